"""The student's directory: its lock, its checkpoints and the record of what it is trained from."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed.checkpoint as dcp
from filelock import FileLock, Timeout
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict

from d3gen.errors import InputError
from d3gen.models.provenance import DISTILL_RECORD_FILE
from d3gen.run.storage.output_paths import check_output_path
from d3gen.training.settings import MUTABLE_ON_RESUME, DistillSettings
from d3gen.utils.atomic_io import write_json

TRAINER_STATE = "trainer_state.json"
_COMPLETE_MARKER = "whole"  # appears in a checkpoint once every rank has written its shard
_LOCK = ".lock"
# The tokenizer, and the vendor's modules, which import each other. d3gen never runs them; other loaders do.
_TEACHER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "chat_template.jinja", "vocab.json", "merges.txt", "generation_config.json", "tokenizer.model", "*.py",
)  # fmt: skip

_NAMES_0_1_0 = {
    "embed_tokens": "embedding", "lm_head": "head", "input_layernorm": "attention_norm", "qkv_proj": "qkv",
    "q_norm": "query_norm", "k_norm": "key_norm", "o_proj": "out", "post_attention_layernorm": "ffn_norm",
    "mlp": "ffn", "shared_expert": "shared", "gate_up_proj": "gate_up", "down_proj": "down",
}  # fmt: skip


class DistillRecord(msgspec.Struct, frozen=True):
    """What a student is made from."""

    teacher: str  # digests, so that either may move
    trajectories: str
    settings: dict[str, Any]
    init: str | None = None  # the digest of the initial checkpoint, where it is not the teacher


class StudentDirectory:
    def __init__(self, path: Path, record: DistillRecord) -> None:
        check_output_path(path)
        self.path, self.record = path, record
        self._check_contents()

    @property
    def is_finished(self) -> bool:
        return (self.path / "config.json").exists()  # written after everything else

    def list_checkpoints(self) -> list[Path]:
        """Oldest first, complete or not."""
        paths = [path for path in self.path.iterdir() if re.fullmatch("checkpoint-[0-9]+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """For the main rank. Inside, every checkpoint is complete."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise InputError(f"another d3gen distill is training {self.path}") from None
        with lock:
            self._check_contents()
            write_json(self.path / DISTILL_RECORD_FILE, self.record)
            for checkpoint in self.list_checkpoints():
                if not (checkpoint / _COMPLETE_MARKER).exists():
                    shutil.rmtree(checkpoint)
            yield

    def keep_newest_checkpoint(self) -> None:
        """Call once every rank has written it. The one before goes only when this one is on disk."""
        *older, newest = self.list_checkpoints()
        _sync_files(newest)
        write_json(newest / _COMPLETE_MARKER, True)
        for checkpoint in older:
            shutil.rmtree(checkpoint)

    def remove_checkpoints(self) -> None:
        """Call once the student is written."""
        _sync_files(self.path)
        for checkpoint in self.list_checkpoints():
            shutil.rmtree(checkpoint)

    def copy_teacher_files(self, teacher: Path) -> None:
        for pattern in _TEACHER_FILES:
            for path in teacher.glob(pattern):
                shutil.copyfile(path, self.path / path.name)

    def _check_contents(self) -> None:
        """Reject a directory that holds anything but this same distillation."""
        if not self.path.exists():
            return
        if not (self.path / DISTILL_RECORD_FILE).exists():
            prefixes = _LOCK, f".{DISTILL_RECORD_FILE}."  # what a kill may leave before the record exists
            if self.path.is_dir() and all(path.name.startswith(prefixes) for path in self.path.iterdir()):
                return
            raise InputError(f"{self.path} exists and was not made by d3gen distill; choose another --out")
        try:
            stored = msgspec.json.decode((self.path / DISTILL_RECORD_FILE).read_bytes(), type=DistillRecord)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.path / DISTILL_RECORD_FILE} is corrupt: {error}") from None
        defaults = DistillSettings.model_validate({}).model_dump(mode="json")  # 0.1.0 had fewer settings
        previous = defaults | stored.settings
        changes = [
            f"{name} was {previous[name]!r} and is now {value!r}"
            for name, value in self.record.settings.items()
            if name not in MUTABLE_ON_RESUME and previous[name] != value
        ]
        if previous["masks"] == "random" and "lora_rank" not in stored.settings and not self.is_finished:
            changes.append("0.1.0 started it, with random masks that did not match the trajectory's counts")
        if stored.teacher != self.record.teacher:
            changes.append("the teacher differs")
        if stored.init != self.record.init:
            changes.append("the initial checkpoint differs")
        if stored.trajectories != self.record.trajectories:
            changes.append("the trajectories differ")
        if changes:
            raise InputError(
                f"{self.path} holds another distillation ({'; '.join(changes)}); "
                "repeat its command to resume it, or choose another --out"
            )


def get_0_1_0_name(name: str) -> str:
    """A parameter's name in 0.1.0's checkpoints. The order, which indexes optimizer.pt, is unchanged."""
    return ".".join(_NAMES_0_1_0.get(part, part) for part in name.removesuffix(".weight").split("."))


def is_sharded_0_1_0(checkpoint: str) -> bool:
    path = Path(checkpoint, "pytorch_model_fsdp_0")
    return path.exists() and "model.network.norm" in dcp.FileSystemReader(path).read_metadata().planner_data


def load_sharded_0_1_0(checkpoint: str, model: nn.Module, optimizer: optim.Optimizer) -> None:
    """Load in place into this rank's shards of the weights and of Adam's state."""
    weights, optimizer_state = get_state_dict(model, optimizer)
    weights, moments = (
        {get_0_1_0_name(name): value for name, value in state.items()}  # type: ignore[union-attr]
        for state in (weights, optimizer_state["state"])
    )
    dcp.load({"model": weights}, checkpoint_id=Path(checkpoint, "pytorch_model_fsdp_0"))
    groups = [{"lr": group["lr"]} for group in optimizer.param_groups]
    state = {"optimizer": {"state": moments, "param_groups": groups}}
    dcp.load(state, checkpoint_id=Path(checkpoint, "optimizer_0"))
    for group, stored in zip(optimizer.param_groups, groups, strict=True):
        group.update(stored)


def _sync_files(directory: Path) -> None:
    for path in directory.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
