"""What a student's directory records of its origin: its teacher, and hashes of its training problems."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

from d3gen.errors import InputError

DISTILL_RECORD_FILE = "distill.json"
TRAINING_PROBLEMS_FILE = "training_problems.json"


def hash_question(question: str) -> str:
    """Ignores case and white space. Students store these, so the definition is part of their format."""
    return hashlib.blake2b("".join(question.casefold().split()).encode(), digest_size=8).hexdigest()


def read_training_problems(model_directory: Path) -> set[str]:
    """Empty for a model that has no such record."""
    return _read_json(model_directory / TRAINING_PROBLEMS_FILE, set[str]) or set()


def read_teacher_digest(model_directory: Path) -> str | None:
    return (_read_json(model_directory / DISTILL_RECORD_FILE, dict) or {}).get("teacher")


def _read_json(path: Path, schema: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=schema) if path.exists() else None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is corrupt: {error}") from None
