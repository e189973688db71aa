"""The compact records as a dataset repository: Parquet shards and a card."""

from pathlib import Path

import msgspec
import pyarrow.parquet as pq

from d3gen.export.arrow_schema import RecordTable, split_entries
from d3gen.export.card import format_dataset_card, get_public_settings
from d3gen.export.destination import DirectoryLayout
from d3gen.export.formats import ExportSource

LAYOUT = DirectoryLayout(
    ("README.md", "data", "data/train-*.parquet"), "README.md", b"[d3gen, diffusion-language-model"
)
SHARD_BYTES = 2**30  # of JSON, which is several times the size of the Parquet


def write_dataset(source: ExportSource, directory: Path) -> None:
    run = source.run
    table = RecordTable(run)
    # `distill` reads these, and needs no run directory.
    metadata = {name: getattr(run.manifest, name) for name in ("family", "identity", "hub")}
    metadata["settings"] = get_public_settings(run.manifest)
    schema = table.schema.with_metadata({"d3gen": msgspec.json.encode(metadata)})
    shards = split_entries(source.entries, SHARD_BYTES)
    (directory / "data").mkdir()
    for index, shard in enumerate(shards):
        path = directory / "data" / f"train-{index:05d}-of-{len(shards):05d}.parquet"
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for batch in table.read_batches(shard):
                writer.write_batch(batch)
    (directory / "README.md").write_text(format_dataset_card(source), encoding="utf-8")
