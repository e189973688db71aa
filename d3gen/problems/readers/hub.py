"""Datasets on the hub, and directories: laid out as a repository there is, or written by `save_to_disk`."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from pathlib import Path
from urllib.parse import quote

import datasets
import msgspec
import pyarrow as pa
from huggingface_hub import cached_assets_path, metadata_load

from d3gen.errors import InputError
from d3gen.problems.columns import ColumnResolver
from d3gen.problems.readers.arrow import read_table
from d3gen.problems.readers.dispatch import SUFFIXES, get_format_suffix, read_file
from d3gen.problems.source import Rows, Source
from d3gen.utils.atomic_io import write_json
from d3gen.utils.hub import resolve_commit, translate_hub_errors


def read_dataset(name: str, source: Source, resolver: ColumnResolver) -> tuple[str, Rows]:
    try:
        split, data = _load(name, source) if Path(name).is_dir() else _load_from_hub(name, source)
    except Exception as error:  # fsspec and Arrow each have their own exception types
        raise InputError(f"cannot load the dataset {source.data}: {error}") from error
    origin = source.data + (f", split {split}" if split else "")
    if isinstance(data, list):
        return origin, chain.from_iterable(read_file(Path(file), resolver) for file in data)
    return origin, read_table(data, origin, resolver)


def _load(name: str, source: Source) -> tuple[str | None, pa.Table | list[str]]:
    """`datasets` finds the files. Its JSON and CSV readers turn 007 into 7, so d3gen parses those."""
    directory = Path(name)
    if (directory / "state.json").exists():
        return None, _get_table(datasets.Dataset.load_from_disk(name))
    if (directory / "dataset_dict.json").exists():
        saved = datasets.DatasetDict.load_from_disk(name)
        split = _choose_split(saved, source)
        return split, _get_table(saved[split])

    split, files = _prepare_files(name, source)
    return split, _open_files(files)


def _load_from_hub(repo_id: str, source: Source) -> tuple[str, pa.Table | list[str]]:
    """Offline, `datasets` takes its newest cache whatever the revision, so index the files by commit."""
    commit = resolve_commit(repo_id, "dataset", source.data_revision)
    index_name = quote(f"{source.subset or ''}+{source.split or '+' + source.default_split}.json", safe="+")
    index_path = cached_assets_path("d3gen", repo_id, commit) / index_name
    with suppress(FileNotFoundError):
        split, files = msgspec.json.decode(index_path.read_bytes())
        if all(Path(file).exists() for file in files):
            return split, _open_files(files)
    with translate_hub_errors(repo_id, "dataset"):
        split, files = _prepare_files(repo_id, source, commit)
    if not all(commit in file for file in files):
        raise InputError(f"commit {commit} is not in the cache, and the hub cannot be reached")
    write_json(index_path, [split, list(map(str, files))])
    return split, _open_files(files)


def _open_files(files: list[str]) -> pa.Table | list[str]:
    if not all(file.endswith(".arrow") for file in files):
        return files
    return _get_table(datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files]))


def _prepare_files(name: str, source: Source, commit: str | None = None) -> tuple[str, list[str]]:
    """The split's local files: JSON and CSV as they are, and other formats converted to Arrow."""
    directory = Path(name)
    try:
        builder = datasets.load_dataset_builder(name, source.subset, revision=commit)
    except ValueError as error:  # several subsets and no default, as in GSM8K
        if source.subset or not re.search(r"config.*\bmain\b", str(error)):
            raise
        builder = datasets.load_dataset_builder(name, "main", revision=commit)
    files = builder.config.data_files or {}  # none when offline, with only the cache to go by
    if directory.is_dir():
        _check_unassigned_files(directory, list(chain.from_iterable(files.values())))
    split = _choose_split(list(map(str, files or builder.info.splits)), source)
    if files and (builder.name in ("json", "csv") or (builder.name == "parquet" and directory.is_dir())):
        return split, datasets.DownloadManager().download(list(files[split]))
    builder.download_and_prepare()
    return split, [entry["filename"] for entry in builder.as_dataset(split).cache_files]


def _get_table(dataset: datasets.Dataset) -> pa.Table:
    return dataset.with_format("arrow")[:]


def _choose_split(splits: Collection[str], source: Source) -> str:
    split = source.split or (next(iter(splits)) if len(splits) == 1 else source.default_split)
    if split not in splits:
        raise InputError(f"it has no split {split!r}; choose one of {', '.join(splits)} with --split")
    return split


def _check_unassigned_files(directory: Path, used: list[str]) -> None:
    """Unless a card lists the files, `datasets` guesses splits from names and drops the rest silently."""
    card = directory / "README.md"
    if card.exists() and (metadata_load(card) or {}).get("configs"):
        return
    known = {Path(file).name for file in used} | set(datasets.data_files.FILES_TO_IGNORE)
    for path in sorted(directory.glob("[!.]*")):
        if get_format_suffix(path) in SUFFIXES and path.suffix != ".txt" and path.name not in known:
            raise InputError(f"{path.name} would belong to no split; give one file as --data, or move it")
