"""How long problems take to become ready to decode: `python benchmarks/problems.py [ROWS ...]`.

Each figure is a fresh process, imports included. "Ready" is every row read and checked, the tokenizer
loaded and a first batch of prompts encoded; workers encode the rest as they claim it.
"""

import csv
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "parquet")
FIRST_BATCH = 512


def generate_rows(count):
    """GSM8K's layout, with about its mean lengths: 240 characters of question and 290 of worked answer."""
    rng = random.Random(0)
    words = ["Ana", "buys", "12", "apples,", "and", "each", "costs", "$3.", "How", "many", "are", "left?"]
    texts = [(" ".join(rng.choices(words, k=45)), " ".join(rng.choices(words, k=54))) for _ in range(1000)]
    for number in range(count):
        question, solution = texts[number % len(texts)]
        yield {"question": f"{number}. {question}", "answer": f"{solution}\n#### {number}"}


def write_rows(path, count):
    stream = generate_rows(count)
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        with pq.ParquetWriter(path, pa.Table.from_pylist(list(generate_rows(1))).schema) as writer:
            while batch := list(islice(stream, 10_000)):
                writer.write_table(pa.Table.from_pylist(batch))
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["question", "answer"])
            table.writeheader()
            table.writerows(stream)
        elif path.suffix == ".json":
            file.writelines((",\n" if n else "[") + json.dumps(row) for n, row in enumerate(stream))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in stream)


def load_first_batch(path, count):
    import d3gen
    from d3gen.problems.loader import load_problems
    from d3gen.problems.source import Source
    from d3gen.problems.tokenizer import PromptTokenizer

    problems = load_problems(Source(data=path)).problems
    tokenizer = PromptTokenizer(Path(d3gen.__file__).parent / "demo" / "teacher")
    tokenizer.encode([problem.question for problem in problems[:FIRST_BATCH]])
    assert len(problems) == count and problems[-1].ground_truth == str(count - 1)
    peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(time.process_time(), int(peak_kb) / 1000)


def main(counts):
    print("| Format | Rows | Wall s | CPU s | Peak MB |\n|---|---|---|---|---|")
    for suffix in FORMATS:
        for count in counts:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory) / f"problems.{suffix}"
                write_rows(path, count)
                start = time.perf_counter()
                output = subprocess.check_output([sys.executable, __file__, "--ready", path, str(count)])
                wall = time.perf_counter() - start
            cpu, peak = map(float, output.split())
            print(f"| {suffix} | {count:,} | {wall:.1f} | {cpu:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ready"]:
        load_first_batch(sys.argv[2], int(sys.argv[3]))
    else:
        main([int(count) for count in sys.argv[1:]] or [100_000, 1_000_000])
