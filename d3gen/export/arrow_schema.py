"""An attempt's fields as Arrow columns. The types come from `Attempt`, so the two cannot drift apart."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import inspect

from d3gen.records import Attempt
from d3gen.run.reading import Run
from d3gen.run.selection import compute_pass_rates
from d3gen.run.storage.index import Entries

BATCH_BYTES = 2**23  # of JSON
_LEADING_COLUMNS = ("id", "idx", "sample", "attempt", "question", "gt_answer", "generated_text", "llm_answer")
_SCALAR_TYPES = {
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
    inspect.BoolType: pa.bool_(),
    inspect.StrType: pa.string(),
    inspect.LiteralType: pa.string(),
    inspect.StructType: pa.struct({"role": pa.string(), "content": pa.string()}),  # Message
    inspect.DictType: pa.json_(),  # extra columns may change type from row to row
}


def _to_arrow_type(type_info: inspect.Type) -> pa.DataType:
    match type_info:
        case inspect.UnionType(types=(value, inspect.NoneType())):
            return _to_arrow_type(value)
        case inspect.ListType(item_type=inspect.IntType()):
            return pa.list_(pa.int32())
        case inspect.ListType(item_type=item):
            return pa.list_(_to_arrow_type(item))
    return _SCALAR_TYPES[type(type_info)]


def build_schema(*names: str) -> pa.Schema:
    types = {field.name: field.type for field in msgspec.structs.fields(Attempt)}
    return pa.schema([(name, _to_arrow_type(inspect.type_info(types[name]))) for name in names])


def build_record_batch(attempts: Sequence[Attempt], schema: pa.Schema) -> pa.RecordBatch:
    columns = []
    for field in schema:
        values = [getattr(attempt, field.name) for attempt in attempts]
        if field.type == pa.json_():
            values = [msgspec.json.encode(value or {}) for value in values]
        elif field.name == "history":
            values = [msgspec.to_builtins(value or []) for value in values]
        elif field.name == "error":
            values = [value or None for value in values]
        elif field.type == pa.bool_():
            values = list(map(bool, values))
        columns.append(pa.array(values, field.type))
    return pa.record_batch(columns, schema=schema)


def split_entries(entries: Entries, max_bytes: int) -> list[Entries]:
    chunk = np.cumsum(entries["length"], dtype=np.int64) // max_bytes
    return np.split(entries, np.flatnonzero(np.diff(chunk)) + 1)


class RecordTable:
    """A run's records with every field that the run uses, and each problem's pass rate."""

    def __init__(self, run: Run) -> None:
        self._run, self._pass_rates, manifest = run, compute_pass_rates(run), run.manifest
        first = next(run.read_records(run.entries[:1]), None)
        has_prompt_fields = manifest.input.rules or manifest.settings.get("system_prompt")
        is_used: dict[str, object] = dict.fromkeys(("history", "omit_instruction"), has_prompt_fields)
        is_used |= {"error": manifest.verifier, "verifier_digest": False}
        is_used["source"] = manifest.input.sources
        is_used["extra"] = len(manifest.input.sources) > 1 or (first and first.extra)  # each keeps its own
        names = dict.fromkeys((*_LEADING_COLUMNS, *Attempt.__struct_fields__))
        self._record_schema = build_schema(*(name for name in names if is_used.get(name, True)))
        self.schema = self._record_schema.append(pa.field("pass_rate", pa.float64()))

    def read_batches(self, entries: Entries) -> Iterator[pa.RecordBatch]:
        for group in split_entries(entries, BATCH_BYTES):
            batch = build_record_batch(list(self._run.read_records(group)), self._record_schema)
            pass_rates = self._pass_rates[group["idx"]]
            yield batch.append_column("pass_rate", pa.array(pass_rates, mask=np.isnan(pass_rates)))
