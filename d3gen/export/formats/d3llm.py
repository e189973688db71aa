"""d3LLM's dense format: a `save_to_disk` directory with the whole sequence after each unmasked token."""

import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from d3gen.errors import InputError
from d3gen.export.arrow_schema import build_record_batch, build_schema
from d3gen.export.destination import DirectoryLayout
from d3gen.export.formats import ExportSource
from d3gen.records import Attempt, compute_unmasking_ranks
from d3gen.utils.atomic_io import write_json

DATA_FILE = "data-00000-of-00001.arrow"
LAYOUT = DirectoryLayout(
    (DATA_FILE, "state.json", "dataset_info.json", "cache-*.arrow"),
    "dataset_info.json",
    b"d3gen trajectories;",
)
BATCH_CELLS = 2**22
MAX_CELLS = 2**29  # of one trajectory, which must fit in memory and in Arrow's 32-bit offsets

_COPIED = build_schema(
    "idx", "question", "prompt_ids", "output_ids", "generated_text", "llm_answer", "gt_answer", "is_correct"
)
_IDS = pa.list_(pa.int32())
SCHEMA = _COPIED.set(3, pa.field("final_output", _IDS)).insert(3, pa.field("trajectory", pa.list_(_IDS)))


def build_dense_trajectory(attempt: Attempt, mask_id: int, has_canvas: bool) -> NDArray[np.int32]:
    """[output, prompt + output]: row k has k + 1 tokens unmasked, which is what the trainer indexes by."""
    ids, step_map, confidence = attempt.output_ids, attempt.step_map, attempt.confidence
    if has_canvas:
        # The blocks that were never decoded repeat the stop token, from left to right.
        padding = attempt.gen_length - len(ids) - len(attempt.tail_ids)
        ids = ids + attempt.tail_ids + ids[-1:] * padding
        step_map = step_map + attempt.tail_step_map + [attempt.steps] * padding
        confidence = confidence + attempt.tail_confidence + [0.0] * padding
    ranks = compute_unmasking_ranks(step_map, confidence).astype(np.int32)
    prompt = len(attempt.prompt_ids)
    rows = np.empty((len(ranks), prompt + len(ranks)), np.int32)
    rows[:] = np.array(attempt.prompt_ids + ids, np.int32)
    np.copyto(rows[:, prompt:], mask_id, where=ranks > np.arange(len(ranks), dtype=np.int32)[:, None])
    return rows


def write_dataset(source: ExportSource, directory: Path) -> None:
    has_canvas = source.run.manifest.has_full_attention
    _check_disk_space(source, directory, has_canvas)
    mask_id = source.run.manifest.settings["mask_id"]
    with pa.OSFile(str(directory / DATA_FILE), "wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
        for attempts in _read_batches(source, has_canvas):
            tables = [build_dense_trajectory(attempt, mask_id, has_canvas) for attempt in attempts]
            columns = build_record_batch(attempts, _COPIED).columns
            columns[3:4] = _to_nested_array(tables), _to_list_array([table[-1] for table in tables])
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
    write_json(
        directory / "dataset_info.json", {"description": f"d3gen trajectories; the mask id is {mask_id}"}
    )
    write_json(
        directory / "state.json",
        {
            "_data_files": [{"filename": DATA_FILE}],
            "_fingerprint": secrets.token_hex(8),  # names the caches that `datasets` derives from it
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        },
    )


def _check_disk_space(source: ExportSource, directory: Path, has_canvas: bool) -> None:
    cells = source.entries["gen_length" if has_canvas else "tokens"].astype(np.int64) ** 2
    min_bytes, free_bytes = 4 * int(cells[cells <= MAX_CELLS].sum()), shutil.disk_usage(directory).free
    if min_bytes > free_bytes:
        raise InputError(
            f"the dense format needs more than {min_bytes / 1e9:,.1f} GB, and {directory.parent} has "
            f"{free_bytes / 1e9:,.1f} GB free; parquet holds the same order in a small fraction of that"
        )


def _read_batches(source: ExportSource, has_canvas: bool) -> Iterator[list[Attempt]]:
    batch, total = [], 0
    for attempt in source.read_unedited_answers("d3llm"):
        num_rows = attempt.gen_length if has_canvas else len(attempt.output_ids)
        cells = num_rows * (len(attempt.prompt_ids) + num_rows)
        if cells > MAX_CELLS:
            source.excluded[f"the dense trajectory would exceed {4 * MAX_CELLS >> 30} GiB"] += 1
            continue
        batch.append(attempt)
        total += cells
        if total >= BATCH_CELLS or len(batch) == 1000:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _compute_offsets(lengths: NDArray | list[int]) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _to_list_array(rows: list[NDArray[np.int32]]) -> pa.Array:
    return pa.ListArray.from_arrays(_compute_offsets([len(row) for row in rows]), np.concatenate(rows))


def _to_nested_array(tables: list[NDArray[np.int32]]) -> pa.Array:
    heights, widths = np.array([table.shape for table in tables]).T
    rows = pa.ListArray.from_arrays(
        _compute_offsets(np.repeat(widths, heights)), np.concatenate(tables, axis=None)
    )
    return pa.ListArray.from_arrays(_compute_offsets(heights), rows)
