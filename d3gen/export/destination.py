"""Where an export goes. It appears atomically, and replaces only what --overwrite allows."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, NamedTuple

from d3gen.errors import InputError
from d3gen.run.storage.output_paths import check_output_path
from d3gen.utils.atomic_io import open_atomic, sync_directory


class DirectoryLayout(NamedTuple):
    """How to recognize an earlier export, since other datasets have the same file names."""

    patterns: Sequence[str]
    signature_file: str
    signature: bytes

    def has_signature(self, directory: Path) -> bool:
        path = directory / self.signature_file
        return path.is_file() and self.signature in path.read_bytes()


class Destination:
    """`layout` is None for a single-file format."""

    def __init__(self, path: Path, overwrite: bool, layout: DirectoryLayout | None, inputs: Sequence[str]):
        self.path = check_output_path(path, inputs)
        self._overwrite, self._layout = overwrite, layout
        self.check()

    def check(self) -> None:
        """Before the work, to fail early, and again after it, since an export can take minutes."""
        path, layout = self.path, self._layout
        if not path.exists():
            return
        if layout is None and not path.is_file():
            raise InputError(f"this format is one file, and {path} is a directory or a device; name a file")
        if layout is not None:
            if not path.is_dir():
                raise InputError(f"this format is a directory, and {path} is a file; name a directory")
            if not (names := sorted(str(entry.relative_to(path)) for entry in path.rglob("*"))):
                return
            patterns = layout.patterns if layout.has_signature(path) else ()
            if others := [name for name in names if not any(fnmatch(name, pattern) for pattern in patterns)]:
                raise InputError(
                    f"{path} already exists and holds {others[0]}, which is no part of such an export, "
                    "so not even --overwrite replaces it; name a new directory"
                )
        if not self._overwrite:
            raise InputError(f"{path} already exists; give --overwrite to replace it")

    @contextmanager
    def open_file(self) -> Iterator[BinaryIO]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(self.path) as file:
            yield file
            self.check()

    @contextmanager
    def open_directory(self) -> Iterator[Path]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(".draft", f".{self.path.name}.", self.path.parent))
        new, old = staging / "new", staging / "old"
        try:
            new.mkdir()
            yield new
            for written in (*new.rglob("*"), new):
                sync_directory(written)  # opens for reading and syncs, which works for a file too
            self.check()
            if self.path.exists():
                self.path.rename(old)
            new.rename(self.path)
            sync_directory(self.path.parent)
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
            shutil.rmtree(staging)
