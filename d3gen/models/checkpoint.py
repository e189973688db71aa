"""A checkpoint directory, validated against its config without reading the weights or importing torch."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from safetensors import SafetensorError, safe_open

from d3gen.errors import InputError
from d3gen.models.locate import locate_model
from d3gen.models.registry import Architecture
from d3gen.models.weight_mapping import get_weight_mappings

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

# Runs store the digest, so these three are part of the run directory's format.
_MAX_FULL_HASH_BYTES = 256 << 20
_SAMPLED_TENSORS = 1024
_SAMPLED_BYTES = 16 << 10


class TensorInfo(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint(Architecture):
    directory: Path
    tensors: dict[str, TensorInfo]

    @classmethod
    def open(cls, model: str | Path, *, weights: bool = True) -> Self:
        """With `weights` off, they are neither fetched nor checked, and `tensors` is empty."""
        directory = locate_model(model, weights=weights)
        architecture = Architecture.from_file(directory / "config.json")
        tensors: dict[str, TensorInfo] = {}
        if weights:
            for file in _list_weight_files(directory):
                tensors |= _read_header(file)
            if architecture.model_config.tie_word_embeddings:
                tensors.pop(architecture.family.tensor_names["lm_head"], None)
            _validate_tensors(tensors, architecture, directory)
        return cls(architecture.config, architecture.family, architecture.model_config, directory, tensors)

    @property
    def block_length(self) -> int:
        """A name such as SDAR-8B-Chat-b32 overrides the config, which may be that of the base model."""
        names = [str(self.config.get("_name_or_path", "")).rstrip("/").rpartition("/")[2]]
        for path in (self.directory.resolve(), self.directory.absolute()):  # they differ for a symlink
            names.insert(0, path.parents[1].name if path.parent.name == "snapshots" else path.name)
        match = re.search(r"-b([1-9][0-9]*)(?![0-9a-z])", " ".join(names), re.IGNORECASE)
        return int(match[1]) if match and self.family.has_block_variants else super().block_length

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def compute_digest(self) -> str:
        """A digest of the config, the tensors' headers and samples of their bytes, whatever the sharding."""
        config = {k: v for k, v in self.config.items() if k not in ("transformers_version", "_name_or_path")}
        digest = hashlib.sha256(msgspec.json.encode(config, order="sorted"))
        hashes_all_bytes = self.weight_bytes <= _MAX_FULL_HASH_BYTES
        stride = 1 if hashes_all_bytes else -(-len(self.tensors) // _SAMPLED_TENSORS)
        for index, (name, tensor) in enumerate(sorted(self.tensors.items())):
            digest.update(msgspec.json.encode([name, tensor.dtype, tensor.shape]))
            # A fine-tune may touch only attention, or only lm_head: stride over the experts alone.
            if index % stride == 0 or ".experts." not in name:
                with tensor.file.open("rb") as file:
                    file.seek(tensor.offset)
                    digest.update(
                        file.read(tensor.size if hashes_all_bytes else min(tensor.size, _SAMPLED_BYTES))
                    )
        return digest.hexdigest()


def _list_weight_files(directory: Path) -> list[Path]:
    if (directory / INDEX).exists():
        try:
            names = msgspec.json.decode((directory / INDEX).read_bytes(), type=_Index).weight_map.values()
        except msgspec.DecodeError as error:
            raise InputError(f"{directory / INDEX} is corrupt: {error}") from None
        return [directory / name for name in sorted(set(names))]
    if files := sorted(directory.glob("*.safetensors")):
        return [directory / SINGLE_FILE] if directory / SINGLE_FILE in files else files
    raise InputError(
        f"{directory} has no .safetensors weights; d3gen reads no other format, and never a pickle"
    )


def _read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        safe_open(path, "numpy")  # checks the header against the file's size
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}, perhaps an unfinished download: {error}") from None
    with path.open("rb") as file:
        header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = TensorInfo(path, entry["dtype"], tuple(entry["shape"]), base + begin, end - begin)
    return tensors


def _validate_tensors(tensors: dict[str, TensorInfo], architecture: Architecture, directory: Path) -> None:
    expected = get_weight_mappings(architecture)
    common = expected.keys() & tensors.keys()
    errors = {
        "missing": expected.keys() - common,
        "unexpected": tensors.keys() - common,
        "of the wrong shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(expected[name].shape)}"
            for name in common
            if tensors[name].shape != expected[name].shape
        ],
        "quantized": [
            f"{name} is {tensors[name].dtype}"
            for name in common
            if tensors[name].dtype not in ("BF16", "F16", "F32", "F64")
        ],
    }
    if messages := [
        f"{len(names)} {kind} ({_format_names(names)})" for kind, names in errors.items() if names
    ]:
        raise InputError(f"the tensors in {directory} do not match its config.json: {'; '.join(messages)}")


def _format_names(names: Collection[str], count: int = 3) -> str:
    return ", ".join(sorted(names)[:count]) + (", ..." if len(names) > count else "")
