"""The guard that every user-named output path passes before anything is written to it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import msgspec

from d3gen.errors import InputError
from d3gen.run.storage.layout import MANIFEST_FILE, RUN_ENTRIES

_MODEL_ENTRIES = (
    "config.json", "generation_config.json", "*.safetensors", "*.safetensors.index.json", "tokenizer.*",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt",
    "*.jinja", "*.py",
)  # fmt: skip
# (owner, the glob that marks its directory, the entries that are reserved there even before they exist)
_OWNERS = (
    ("run", MANIFEST_FILE, RUN_ENTRIES),
    ("student", "distill.json", ("distill.json", "trainer_state.json", "checkpoint-*", *_MODEL_ENTRIES)),
    ("model", "*.safetensors", _MODEL_ENTRIES),
)


def check_output_path(path: Path, inputs: Iterable[str | Path] = ()) -> Path:
    """Return `path` resolved, unless it belongs to a run or a model, overwrites `inputs` or is unwritable."""
    path = path.expanduser().absolute()
    resolved = path.resolve()
    # Both paths: a link may lead into a run, and a run's own entry may be a link that leads out of it.
    for entry in (path, *(() if ".." in path.parts else path.parents), resolved, *resolved.parents):
        for owner, marker, patterns in _OWNERS:
            if any(fnmatch(entry.name, pattern) for pattern in patterns) and any(entry.parent.glob(marker)):
                raise InputError(f"{path} belongs to the {owner} in {entry.parent}; name another output path")
    for input_path in (Path(name).expanduser().resolve() for name in inputs):
        if resolved.exists() and input_path.exists() and input_path.is_relative_to(resolved):
            raise InputError(f"{path} would overwrite the input {input_path}; name another output path")
    parent = next(entry for entry in (resolved.parent, *resolved.parents) if entry.exists())
    if not resolved.is_dir() and not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"cannot write {path}: {parent} is not a writable directory")
    return resolved


def check_output_file(
    path: Path, kind: str, is_replaceable: Callable[[Path], bool], inputs: Iterable[str | Path] = ()
) -> Path:
    """As `check_output_path`. An existing file must be empty, or an earlier output of this `kind`."""
    resolved = check_output_path(path, inputs)
    if resolved.exists() and not resolved.is_file():
        raise InputError(f"{path} is a directory or a device; name a file")
    if resolved.exists() and resolved.stat().st_size and not is_replaceable(resolved):
        raise InputError(f"{path} exists and is not {kind}; name another file, or remove it")
    return resolved


def check_json_output(path: Path, command: str, key: str, inputs: Iterable[str | Path] = ()) -> Path:
    """For the result of `d3gen command`, which is a small JSON object that has `key`."""

    def is_earlier_result(existing: Path) -> bool:
        with existing.open("rb") as file, suppress(ValueError, RecursionError):
            return key in msgspec.json.decode(file.read(1 << 24), type=dict)
        return False

    if path.expanduser().is_dir() or not path.expanduser().parent.is_dir():
        raise InputError(f"--to {path} is not a file in an existing directory")
    return check_output_file(path, f"a result of d3gen {command}", is_earlier_result, inputs)
