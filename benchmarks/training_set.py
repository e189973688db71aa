"""Selection, statistics and the Python interface: `python benchmarks/training_set.py [ROWS ...]`.

The synthetic run has ROWS attempts of 30 prompt and 40 to 79 output tokens: four samples per problem, 70%
correct, two sources and one kept column. Each stage is timed in a process of its own.
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets

from d3gen.api.inputs import InputStore
from d3gen.export.exporter import export_run
from d3gen.run.metrics.statistics import compute_statistics
from d3gen.run.reading import Run
from d3gen.run.selection import SelectionSettings, select_entries

sys.path.append(str(Path(__file__).parent.parent / "tests"))

SHORTEST = SelectionSettings(select="shortest", max_pass_rate=0.9)
RUN_STAGES = {
    "open the run": lambda run: Run(run.directory),
    "select": lambda run: select_entries(run, SHORTEST),
    "statistics": compute_statistics,
    "export the selection to Parquet": lambda run: export_run(
        run.directory, "parquet", run.directory / "export", selection=SHORTEST
    ),
    "to_dataset": Run.to_dataset,
    "to_pandas": Run.to_pandas,
}
INPUT_STAGES = {"save a list of dicts": list, "save a Dataset": datasets.Dataset.from_list}


def write_run(directory, row_count):
    import run_directories

    rng = random.Random(0)

    def create_attempt(row):
        length = rng.randrange(40, 80)
        return run_directories.create_attempt(
            row // 4,
            "correct" if rng.random() < 0.7 else "wrong",
            sample=row % 4,
            prompt_ids=[1000] * 30,
            output_ids=[row, *range(1001, 1000 + length)],
            step_map=list(range(length)),
            confidence=[0.9876] * length,
            steps=length,
            generated_text="word " * length,
            source="ab"[row // 4 % 2],
            extra={"level": row // 4 % 5},
        )

    run_directories.write_run(directory, map(create_attempt, range(row_count)), row_count // 4, samples=4)
    Run(directory)  # builds the index, as the workers would


def measure_stage(directory, row_count, stage):
    if stage in RUN_STAGES:
        function, argument = RUN_STAGES[stage], Run(directory)
    else:
        rows = [{"question": f"{'word ' * 40}{row}?", "answer": str(row)} for row in range(row_count)]
        function, argument = InputStore(directory).save_sources, INPUT_STAGES[stage](rows)
    wall, cpu = time.perf_counter(), time.process_time()
    function(argument)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(f"| {stage} | {row_count:,} | {wall:.2f} | {cpu:.2f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    match sys.argv[1:]:
        case ["--stage", directory, row_count, "write"]:
            write_run(Path(directory), int(row_count))
        case ["--stage", directory, row_count, stage]:
            measure_stage(Path(directory), int(row_count), stage)
        case row_counts:
            print("| Stage | Rows | Wall s | CPU s | Peak MB |\n|---|---|---|---|---|", flush=True)
            for row_count in row_counts or ["100000", "1000000"]:
                with tempfile.TemporaryDirectory() as directory:
                    for stage in ("write", *RUN_STAGES, *INPUT_STAGES):
                        subprocess.run(
                            [sys.executable, __file__, "--stage", directory, row_count, stage], check=True
                        )
