"""Wall time and peak memory of each command and Python call, each in a fresh process.

python benchmarks/commands.py directory 20 100000 1000000    attempts in a synthetic run, 15 kB each
python benchmarks/commands.py model 20 2000               problems of demo:test, with the demo teacher
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RESUME_SCAN = """
from d3gen.run.metrics.progress import Progress
from d3gen.run.reading import Run
run = Run("run")
Progress.from_run(run), run.outcomes.get_pending()
"""
READ = """
from d3gen.run.reading import Run
assert sum(len(attempt.step_map) for attempt in Run("run").kept())
"""
ENGINE = """
import d3gen
from d3gen.models.locate import DEMO_TEACHER
from d3gen.run.reading import Run
run = Run("run")
prompts = [attempt.prompt_ids for attempt in run.attempts() if attempt.attempt == 0]
ids = {name: run.manifest.settings[name] for name in ("mask_id", "eos_ids")}
assert list(d3gen.Engine.load(DEMO_TEACHER, "cpu").generate(prompts, d3gen.Decoding(gen_length=160, **ids)))
"""
CHECK = """
import d3gen
from d3gen.run.reading import Run
assert any([d3gen.check_answer(a.generated_text, a.gt_answer).correct for a in Run("run").attempts()])
"""


def measure_process(label, *arguments, directory):
    """The peak is that of the largest process, not the sum over a command's workers."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise SystemExit(f"{label} failed:\n{output.read()}")
    print(f"  {label:<36}{time.perf_counter() - started:7.2f} s {usage.ru_maxrss / 1024:6.0f} MB", flush=True)


def measure_command(command_line, *extra_arguments, directory):
    measure_process(command_line, "-m", "d3gen", *command_line.split(), *extra_arguments, directory=directory)


def measure_run_commands(attempts, directory):
    # In another process: a child's peak memory starts from its parent's.
    writer = Path(__file__).with_name("synthetic_run.py")
    subprocess.run([sys.executable, writer, directory / "run", str(attempts)], check=True)
    os.sync()
    measure_process("build the index", "-c", RESUME_SCAN, directory=directory)
    measure_process("resume scan", "-c", RESUME_SCAN, directory=directory)
    measure_process("Run.kept", "-c", READ, directory=directory)
    for command_line in ("--help", "status run", "merge run", "verify run", "show run 7", "report run"):
        measure_command(command_line, directory=directory)
    for format in ("messages", "parquet"):
        measure_command(f"export run --format {format}", "--to", format, directory=directory)
    size = sum(path.stat().st_size for path in directory.glob("run/parts/*"))
    print(
        f"  {size / 1e6:,.1f} MB of parts; report: {(directory / 'run/report.html').stat().st_size:,} bytes"
    )


def measure_model_commands(problems, directory):
    job = ["--model", "demo", "--data", "demo:test", "--limit", str(problems), "--gen-length", "160"]
    measure_command("generate --dry-run", *job, directory=directory)
    measure_command("generate", *job, "--out", "run", directory=directory)
    measure_command("generate run", directory=directory)
    measure_command("eval --thresholds 0.95", *job, directory=directory)
    measure_command("distill run --epochs 1", "--out", "student", directory=directory)
    measure_command("doctor --model demo", directory=directory)
    measure_process("Engine.generate", "-c", ENGINE, directory=directory)
    measure_process("check_answer", "-c", CHECK, directory=directory)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("group", choices=["directory", "model"])
    parser.add_argument("sizes", type=int, nargs="+")
    options = parser.parse_args()
    for size in options.sizes:
        print(f"{size:,}")
        with tempfile.TemporaryDirectory() as directory:
            {"directory": measure_run_commands, "model": measure_model_commands}[options.group](
                size, Path(directory)
            )


if __name__ == "__main__":
    main()
