"""Inject faults into a run, and check that its result equals that of a run without faults.

python benchmarks/chaos.py --kills 50 --limit 1000
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

# (target, signal). A killed worker is restarted by its launcher, and the rest by running the command again.
FAULTS = [
    ("worker", signal.SIGKILL),
    ("launcher", signal.SIGKILL),
    ("launcher", signal.SIGTERM),
    ("launcher", signal.SIGINT),
    ("launcher", signal.SIGUSR1),
    ("power failure", signal.SIGKILL),
]


def start_launcher(directory, arguments, workers, batch_size):
    command = [sys.executable, "-m", "d3gen", "generate", *arguments, "--out", directory]
    command += ["--workers", workers, "--batch-size", batch_size, "--max-restarts", 100]
    return psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


def read_records(directory):
    records = []
    for part in sorted(directory.glob("parts/*.jsonl")):
        for record in part.read_bytes().split(b"\n"):
            with suppress(ValueError):
                records.append(json.loads(record))
    return records


def wait_for_work(launcher, directory, rng):
    """Mostly until a part has grown; now and then the fault comes while the workers start."""
    known = set(directory.glob("parts/*"))
    early = rng.random() < 0.15
    while launcher.poll() is None:
        if launcher.children() if early else set(directory.glob("parts/*")) - known:
            time.sleep(rng.uniform(0, 2 if early else 0.3))
            break
        time.sleep(0.02)
    return launcher.poll() is None


def inject_fault(launcher, directory, target, number, rng):
    """Seconds until every process that should end has ended."""
    workers = launcher.children()
    descendants = launcher.children(recursive=True)
    targets = {"worker": rng.sample(workers, min(1, len(workers))), "launcher": [launcher]}
    started = time.monotonic()
    for process in targets.get(target, [launcher, *workers]):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    while any(map(is_alive, descendants if target == "worker" else [launcher, *descendants])):
        if time.monotonic() - started > 30:
            raise SystemExit(f"processes outlived {number.name} to the {target}")
        time.sleep(0.02)
    seconds = time.monotonic() - started
    if target != "worker" and launcher.wait() == 0 and not (directory / "summary.json").exists():
        raise SystemExit(f"exit status 0 after {number.name}, with the run incomplete")
    if target == "power failure" and (parts := sorted(directory.glob("parts/*.jsonl"))):
        with parts[-1].open("r+b") as part:  # its unsynced end is gone, in the middle of a line
            part.truncate(max(0, parts[-1].stat().st_size - rng.randrange(1, 3000)))
    return seconds


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def strip_confidences(record):
    """Confidences are rounded differently in different batches."""
    return {key: value for key, value in record.items() if "confidence" not in key}


def get_key(record):
    return record["idx"], record["sample"], record["attempt"]


def compare_runs(directory, reference):
    actual_records, expected_records = read_records(directory), read_records(reference)
    counts, expected = (
        Counter(map(get_key, actual_records)),
        {get_key(record): strip_confidences(record) for record in expected_records},
    )
    merged, merged_reference = (
        [
            strip_confidences(json.loads(record))
            for record in (item / "trajectories.jsonl").read_bytes().splitlines()
        ]
        for item in (directory, reference)
    )
    return {
        "attempts": len(actual_records),
        "kept": len(merged),
        "lost": len(expected.keys() - counts.keys()),
        "duplicated": counts.total() - len(counts),
        "different": sum(
            strip_confidences(record) != expected.get(get_key(record)) for record in actual_records
        ),
        "same_merge": merged == merged_reference,
    }


def run_with_faults(directory, arguments, kills, seed, max_workers=3, batch_sizes=(4, 8, 16)):
    """Run to the end under `kills` faults. A run that ends before the last of them reports fewer."""
    rng, injected, slowest, launcher = random.Random(seed), Counter(), 0.0, None
    faults = [fault for _ in range(0, kills, len(FAULTS)) for fault in rng.sample(FAULTS, len(FAULTS))]
    try:
        while True:
            if launcher is None or launcher.poll() is not None:
                launcher = start_launcher(
                    directory, arguments, rng.randint(1, max_workers), rng.choice(batch_sizes)
                )
            if injected.total() == kills or not wait_for_work(launcher, directory, rng):
                break
            target, number = faults[injected.total()]
            slowest = max(slowest, inject_fault(launcher, directory, target, number, rng))
            injected[f"{number.name} {target}"] += 1
        if launcher.wait() != 0:
            raise SystemExit(f"the last launch ended with status {launcher.wait()}")
    finally:
        if launcher and launcher.poll() is None:
            launcher.kill()
    return {"kills": injected.total(), "faults": dict(injected), "slowest_stop_s": round(slowest, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--limit", type=int, default=1000, help="problems; enough to outlast the kills")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    arguments = ["--model", "demo", "--data", "demo", "--device", "cpu", "--gen-length", 128]
    arguments += ["--limit", options.limit]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, reference = (
            Path(temporary_directory, "disturbed"),
            Path(temporary_directory, "undisturbed"),
        )
        if start_launcher(reference, arguments, workers=1, batch_size=64).wait():
            raise SystemExit("the undisturbed run failed")
        result = run_with_faults(directory, arguments, options.kills, options.seed) | compare_runs(
            directory, reference
        )
    print(json.dumps(result, indent=2))
    sys.exit(
        result["lost"] or result["duplicated"] or not result["same_merge"] or result["kills"] < options.kills
    )


if __name__ == "__main__":
    main()
