"""Selects the reader for a source, by its kind and its file name."""

import re
from pathlib import Path

from d3gen.errors import InputError
from d3gen.problems.columns import ColumnResolver
from d3gen.problems.readers.csv import read_csv
from d3gen.problems.readers.json import read_json
from d3gen.problems.source import Rows, Source

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet")


def get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, resolver: ColumnResolver) -> Rows:
    suffix = get_format_suffix(path)
    if suffix in JSON_SUFFIXES:
        return read_json(path, has_lines_suffix=suffix != ".json")
    if suffix in CSV_SUFFIXES:
        return read_csv(path, prefer_tabs=suffix != ".csv", resolver=resolver)
    if suffix == ".parquet":
        from d3gen.problems.readers.arrow import read_parquet

        return read_parquet(path, resolver)
    raise InputError(
        f"cannot infer the format of {path} from its name; save it as .jsonl, .json, .csv, .tsv or .parquet"
    )


def read_source(source: Source, resolver: ColumnResolver) -> tuple[str, Rows]:
    """The source's name for messages, and its rows."""
    data, path = source.data, Path(source.data).expanduser()
    if not data:
        raise InputError("--data is empty; give a file, a dataset directory, a hub id or demo")
    if data == "demo" or data.startswith("demo:"):
        return _read_demo(data.partition(":")[2] or source.split or source.default_split)
    if path.is_file():
        return str(path), read_file(path, resolver)
    if path.exists() and not path.is_dir():
        raise InputError(f"{data} is a pipe or a device; a resume reads it again, so save it to a file")
    if path.is_dir() or (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", data) and get_format_suffix(path) not in SUFFIXES
    ):
        from d3gen.problems.readers.hub import read_dataset  # importing `datasets` is slow

        return read_dataset(str(path.resolve()) if path.is_dir() else data, source, resolver)
    raise InputError(f"there is no file or directory {data}, and it is not a hub id such as openai/gsm8k")


def _read_demo(split: str) -> tuple[str, Rows]:
    from d3gen.demo.problems import generate_problems

    rows = ({"question": question, "answer": answer} for question, answer in generate_problems(split))
    return f"demo:{split}", ((f"demo:{split}, row {number}", row) for number, row in enumerate(rows, 1))
