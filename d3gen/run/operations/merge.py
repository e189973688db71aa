"""`d3gen merge`: builds the result files from the parts of a run, or of a job's shards. It is idempotent."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from d3gen.errors import InputError
from d3gen.power.trace import write_trace
from d3gen.run.metrics.display import format_corrupt_records
from d3gen.run.metrics.summary import Summary, summarize_run
from d3gen.run.metrics.throughput import read_throughput
from d3gen.run.reading import Run
from d3gen.run.storage import layout
from d3gen.run.storage.index import Entries
from d3gen.run.storage.lock import lock_run_directory
from d3gen.run.storage.manifest import Manifest, read_manifest
from d3gen.run.storage.resume import check_same_job
from d3gen.utils.atomic_io import open_atomic, write_json
from d3gen.utils.formatting import print_message

_TRACE_SETTINGS = ("gen_length", "block_length", "steps", "threshold", "temperatures", "seed")
_RecordKey = msgspec.defstruct("_RecordKey", [("idx", int), ("sample", int), ("attempt", int)])


def merge_runs(run_directories: Sequence[Path], output_directory: Path) -> Summary:
    """Only `output_directory` changes."""
    _merge_manifests(run_directories)  # validate before creating the output directory
    with lock_run_directory(output_directory):
        if sources := [path for path in run_directories if not path.samefile(output_directory)]:
            is_run = (output_directory / layout.MANIFEST_FILE).exists()
            manifest = _merge_manifests([output_directory, *sources] if is_run else sources)
            (output_directory / layout.SUMMARY_FILE).unlink(missing_ok=True)
            manifest.write(output_directory)
            for source in sources:
                _copy_worker_files(source, output_directory)
        return write_results(open_for_merge(output_directory))


def open_for_merge(run_directory: Path) -> Run:
    """Raises if an earlier merge wrote a row of which the parts have no record: a merge would drop it."""
    run = Run(run_directory, rebuild_index=True)  # parse every record that may reach the results
    for message in format_corrupt_records(run):
        print_message(message)
    decode_key, fields = msgspec.json.Decoder(_RecordKey).decode, list(_RecordKey.__struct_fields__)
    recorded = {*run.entries[fields].tolist(), *run.superseded[fields].tolist()}
    for path in (run_directory / layout.TRAJECTORIES_FILE, run_directory / layout.UNVERIFIED_FILE):
        missing_count = 0
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    missing_count += msgspec.structs.astuple(decode_key(line)) not in recorded
        if missing_count:
            raise InputError(
                f"{path} has {missing_count:,} rows with no readable record in the parts, and was left "
                "unchanged. Restore the parts, resume the run to decode them again, or move the file away"
            )
    return run


def write_results(run: Run) -> Summary:
    """The caller holds the run lock. The summary is written last, so that it never describes older files."""
    directory, settings = run.directory, run.manifest.settings
    _write_records(run, run.kept_entries, directory / layout.TRAJECTORIES_FILE)
    if len(run.unverified_entries):
        _write_records(run, run.unverified_entries, directory / layout.UNVERIFIED_FILE)
    else:  # its rows have since been verified
        (directory / layout.UNVERIFIED_FILE).unlink(missing_ok=True)
    workers = read_throughput(directory)
    summary = summarize_run(run, workers)
    labels = {"model": Path(settings["model"]).name, "num_requests": summary.problems}
    labels |= {name: settings[name] for name in _TRACE_SETTINGS}
    batch_size = max((worker.samples[-1].batch_size for worker in workers), default=settings["batch_size"])
    write_trace(directory / layout.POWER_DIRECTORY, directory / layout.POWER_TRACE_FILE, batch_size, labels)
    write_json(directory / layout.SUMMARY_FILE, summary)
    return summary


def _write_records(run: Run, entries: Entries, path: Path) -> None:
    with open_atomic(path) as file:
        file.writelines(line if line.endswith(b"\n") else line + b"\n" for line in run.read_lines(entries))


def _merge_manifests(run_directories: Sequence[Path]) -> Manifest:
    """The result covers the whole job, so a missing shard leaves it incomplete."""
    first, *others = manifests = [read_manifest(path) for path in run_directories]
    for path, other in zip(run_directories[1:], others, strict=True):
        check_same_job(first, other, (run_directories[0], path))
    launches = {(item.number, item.token): item for manifest in manifests for item in manifest.launches}
    return msgspec.structs.replace(
        first, settings=first.settings | {"shard": None}, launches=[launches[key] for key in sorted(launches)]
    )


def _copy_worker_files(source: Path, output_directory: Path) -> None:
    """Each file has one writer, which only appends, so the shorter copy is a prefix of the longer."""
    for name in (layout.PARTS_DIRECTORY, layout.THROUGHPUT_DIRECTORY, layout.POWER_DIRECTORY):
        for path in layout.list_worker_files(source / name):
            copy = output_directory / name / path.name
            if not copy.exists() or copy.stat().st_size < path.stat().st_size:
                copy.parent.mkdir(exist_ok=True)
                with path.open("rb") as original, open_atomic(copy) as file:
                    shutil.copyfileobj(original, file)
