"""One export, from a run directory to its destination."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from d3gen.errors import InputError
from d3gen.export.destination import Destination, DirectoryLayout
from d3gen.export.formats import ExportSource, d3llm, parquet, text
from d3gen.problems.tokenizer import PromptTokenizer, load_recorded_tokenizer
from d3gen.run.reading import Run
from d3gen.run.selection import SelectionSettings
from d3gen.run.storage.manifest import Manifest, read_manifest
from d3gen.run.storage.revisions import get_teacher_reference


class Format(NamedTuple):
    write: Callable[..., None]  # (source, directory or open file[, tokenizer])
    layout: DirectoryLayout | None = None  # None: a single file
    needs_tokenizer: bool = False


FORMATS = {
    "d3llm": Format(d3llm.write_dataset, d3llm.LAYOUT),
    "tracerl": Format(text.write_tracerl, needs_tokenizer=True),
    "messages": Format(text.write_messages),
    "dparallel": Format(text.write_dparallel, needs_tokenizer=True),
    "parquet": Format(parquet.write_dataset, parquet.LAYOUT),
}


class ExportResult(msgspec.Struct, frozen=True):
    path: str
    format: str
    rows: int
    excluded: dict[str, int] = msgspec.field(name="left_out")  # by cause
    complete: bool  # whether the run was
    corrupt_records: int = msgspec.field(name="damaged_lines")


def export_run(
    run_directory: Path,
    format: str,
    output_path: Path,
    *,
    selection: SelectionSettings | None = None,
    include_failed: bool = False,
    include_unverified: bool = False,
    overwrite: bool = False,
    tokenizer: str | None = None,
) -> ExportResult:
    (write, layout, needs_tokenizer), manifest = FORMATS[format], read_manifest(run_directory)
    destination = Destination(output_path, overwrite, layout, manifest.list_input_paths())
    arguments = [_load_tokenizer(manifest, tokenizer)] if needs_tokenizer else []
    run = Run(run_directory, manifest)
    source = ExportSource(run, selection or SelectionSettings(), include_failed, include_unverified)
    if source.unselected and not source.row_count:
        raise InputError(f"the selection leaves nothing to export: {_format_causes(source.unselected)}")
    if not source.row_count:
        hint = f"; --include-failed exports its {len(run.entries):,} attempts" if len(run.entries) else ""
        raise InputError(f"{run_directory} has no correct trajectories to export{hint}")
    with destination.open_directory() if layout else destination.open_file() as target:
        write(source, target, *arguments)
        if not source.row_count:
            causes = _format_causes(source.excluded)
            raise InputError(f"no attempt in {run_directory} fits the {format} format: {causes}")
    excluded = source.unselected | source.excluded
    is_complete, path = not len(run.outcomes.get_pending()), str(destination.path)
    return ExportResult(path, format, source.row_count, excluded, is_complete, len(run.corrupt_records))


def _format_causes(counts: dict[str, int]) -> str:
    return "; ".join(f"in {count:,}, {cause}" for cause, count in counts.items())


def _load_tokenizer(manifest: Manifest, override: str | None) -> PromptTokenizer:
    try:
        return load_recorded_tokenizer(get_teacher_reference(manifest, override), manifest.identity.tokenizer)
    except InputError as error:
        raise InputError(f"{error}; name the run's teacher with --tokenizer") from error
