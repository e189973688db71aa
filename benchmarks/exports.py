"""Time and memory of each export: `python benchmarks/exports.py [TRAJECTORIES ...]`.

Each figure is one `d3gen export` process, on a synthetic run of about 106 prompt and 178 output tokens a
trajectory. The dense format writes 205 kB for each, so mind the temporary directory's space.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

sys.path.append(str(Path(__file__).parent.parent / "tests"))

FORMATS = ("messages", "dparallel", "parquet", "tracerl", "d3llm")


def write_run(directory, count):
    import run_directories

    from d3gen.models.locate import DEMO_TEACHER
    from d3gen.problems.tokenizer import PromptTokenizer
    from d3gen.run.storage.manifest import Identity

    prompt_tokenizer, rng = PromptTokenizer(DEMO_TEACHER), random.Random(0)

    def format_sum(terms):
        return " + ".join(str(rng.randrange(100, 1000)) for _ in range(terms))

    def create_attempts():
        for idx in range(count):
            question, text = format_sum(16), format_sum(30)
            [prompt_ids], [ids] = (
                prompt_tokenizer.encode([question]),
                prompt_tokenizer.tokenize([text + "<|role_end|>"]),
            )
            yield run_directories.create_attempt(
                idx,
                question=question,
                prompt_ids=prompt_ids,
                generated_text=text,
                output_ids=ids,
                step_map=[position // 32 * 13 + int(13 * rng.random()) for position in range(len(ids))],
                confidence=[round(rng.random(), 4) for _ in ids],
            )

    run_directories.write_run(directory, create_attempts(), count)
    identity = Identity("model", prompt_tokenizer.compute_digest(), "data")
    msgspec.structs.replace(run_directories.create_manifest(count), identity=identity).write(directory)


def measure_export(run, format):
    directory = run.parent / format
    command = [sys.executable, "-m", "d3gen", "export", run, "--format", format, "--to", directory / "out"]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    assert status == 0
    rows = msgspec.json.decode(process.stdout.read())["rows"]
    size = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    shutil.rmtree(directory)
    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000
    return f"| {format} | {rows:,} | {wall:.1f} | {cpu:.1f} | {peak:.0f} | {size / 1e6:,.1f} |"


def main(counts):
    print("| Format | Rows | Wall s | CPU s | Peak MB | Written MB |\n|---|---|---|---|---|---|")
    for count in counts:
        with tempfile.TemporaryDirectory() as directory:
            run = Path(directory) / "run"
            # In another process: a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, __file__, "--write", run, str(count)], check=True)
            for format in FORMATS:
                print(measure_export(run, format), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_run(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        main([int(count) for count in sys.argv[1:]] or [1000, 20_000])
