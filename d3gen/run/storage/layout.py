"""The file names of a run directory. docs/run-directory.md describes their contents."""

import re
from pathlib import Path

MANIFEST_FILE = "run.json"
LOCK_FILE = "run.lock"
TRAJECTORIES_FILE = "trajectories.jsonl"
UNVERIFIED_FILE = "unverified.jsonl"
SUMMARY_FILE = "summary.json"
POWER_TRACE_FILE = "power.tsv"
LOG_DIRECTORY = "logs"
INDEX_DIRECTORY = "index"
INPUT_DIRECTORY = "run.inputs"  # problems that `d3gen.generate` was given in memory
# These hold one file per worker and launch, named by `Launch.get_file_name`.
PARTS_DIRECTORY = "parts"
THROUGHPUT_DIRECTORY = "speed"
POWER_DIRECTORY = "power"

RUN_ENTRIES = [value for name, value in globals().items() if name.endswith(("_FILE", "_DIRECTORY"))]


def get_launch_number(path: Path) -> int:
    return int(re.findall("[0-9]+", path.name)[0])


def list_worker_files(directory: Path) -> list[Path]:
    """Earliest launch first, so that a later record supersedes an earlier one."""
    return sorted(directory.glob("[0-9]*.jsonl"), key=lambda path: (get_launch_number(path), path.name))
