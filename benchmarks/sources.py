"""Times each stage between the input files and a job's problems: `python benchmarks/sources.py [ROWS ...]`.

Each size runs in a fresh process. It reads two JSON Lines sources of GSM8K-sized questions, of which 10%
are repeated, excludes a test set of 1,319 that it partly contains, and shuffles and interleaves the rest.
Another process then corrects every thousandth ground truth of a run that has a record for each problem.
"""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from itertools import accumulate
from pathlib import Path

NUM_TEST_ROWS = 1319
LEAK_INTERVAL = 1000  # rows between two test problems


def write_inputs(directory, row_count):
    """Words follow Zipf's law, so that short n-grams recur as they do in real text."""
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 7))) for _ in range(5000)]
    weights = list(accumulate(1 / rank for rank in range(1, 5001)))

    def create_text(word_count):
        return " ".join(rng.choices(vocabulary, cum_weights=weights, k=word_count))

    sentences = [create_text(14) + "." for _ in range(20_000)]
    test_questions = [create_text(45) + "?" for _ in range(NUM_TEST_ROWS)]
    (directory / "test.jsonl").write_text("".join(json.dumps({"question": q}) + "\n" for q in test_questions))
    for name, numbers in (("a", range(row_count // 2)), ("b", range(row_count // 2, row_count))):
        with (directory / f"{name}.jsonl").open("w") as file:
            for number in numbers:
                if number % 10 != 9:
                    question = f"Problem {number}. {' '.join(rng.choices(sentences, k=3))}"
                    answer = f"{' '.join(rng.choices(sentences, k=4))}\n#### {number}"
                if number % LEAK_INTERVAL == 0:
                    question = f"Problem {number}. {rng.choice(test_questions)}"
                print(json.dumps({"question": question, "answer": answer}), file=file)


def time_stages(directory):
    from d3gen.problems import mixture
    from d3gen.problems.source import InputSettings

    seconds = Counter()

    def add_timer(owner, name, stage):
        function = getattr(owner, name)

        @wraps(function)
        def call_timed(*arguments):
            start = time.process_time()
            result = function(*arguments)
            seconds[stage] += time.process_time() - start
            return result

        setattr(owner, name, call_timed)

    add_timer(mixture, "load_problems", "read")
    add_timer(mixture._Selector, "_drop_test_problems", "exclude")
    add_timer(mixture._Selector, "_select_unique", "de-duplicate")
    add_timer(mixture._Selector, "renumber_problems", "shuffle and interleave")
    add_timer(mixture, "compute_digest", "digest")
    data = [{"data": f"{directory}/a.jsonl", "weight": 2}, f"{directory}/b.jsonl"]
    result = mixture.load_mixture(InputSettings(data=data, exclude=f"{directory}/test.jsonl", shuffle=True))
    row_count = sum(source.rows for source in result.sources)
    assert len(result.excluded) == row_count // LEAK_INTERVAL
    assert len(result.problems) == row_count - row_count // 10 - len(result.excluded)
    seconds["total, with imports"] = time.process_time()
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    stages = ", ".join(f"{stage} {value:.1f}" for stage, value in seconds.items())
    print(f"{row_count:,} rows, CPU seconds: {stages}; peak {peak_gb:.2f} GB", flush=True)


def time_correction(directory):
    import msgspec
    from synthetic_run import create_template

    from d3gen.config import validate_settings
    from d3gen.run.job import prepare_job
    from d3gen.run.operations.correct import correct_records
    from d3gen.run.reading import Run

    data, out = [f"{directory}/{name}.jsonl" for name in "ab"], Path(directory, "run")
    job = prepare_job(validate_settings({"model": "demo", "data": data, "keep_duplicates": True, "out": out}))
    (out / "parts").mkdir(parents=True)
    record = create_template(random.Random(0), correct=True)
    with (out / "parts" / "0001-0-000.jsonl").open("wb") as part:
        for problem in job.problems:
            record.idx, record.id, record.question = problem.idx, problem.id, problem.question
            record.gt_answer = problem.ground_truth if problem.idx % 1000 else "-1"
            part.write(msgspec.json.encode(record) + b"\n")
    identity = msgspec.structs.replace(job.manifest.identity, data="before the correction")
    msgspec.structs.replace(job.manifest, identity=identity).write(out)
    Run(out)  # builds the index, as any earlier command on the run does
    start = time.process_time()
    assert correct_records(job, job.manifest)[1] == len(job.problems) // 1000
    print(f"  correction: {time.process_time() - start:.1f} CPU seconds", flush=True)


def main(row_counts):
    for row_count in row_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory), row_count)
            start = time.perf_counter()
            subprocess.run([sys.executable, __file__, "--time", directory], check=True)
            print(f"  wall {time.perf_counter() - start:.1f} s", flush=True)
            subprocess.run([sys.executable, __file__, "--correct", directory], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        time_stages(sys.argv[2])
    elif sys.argv[1:2] == ["--correct"]:
        time_correction(sys.argv[2])
    else:
        main([int(count) for count in sys.argv[1:]] or [100_000, 1_000_000])
