"""Resolves a model name to a local directory."""

from pathlib import Path

from d3gen.errors import InputError
from d3gen.models.registry import Architecture
from d3gen.utils.hub import parse_hub_reference, resolve_commit, translate_hub_errors

DEMO_TEACHER = Path(__file__).parent.parent / "demo" / "teacher"
_METADATA_PATTERNS = ["*.json", "*.jinja", "*.txt", "*.model"]  # never a pickle


def locate_model(model: str | Path, *, weights: bool = True, code: bool = False) -> Path:
    """The directory of `demo`, a path, or a hub `owner/name[@revision]`, which is downloaded once.

    `code` also fetches the `*.py` files, which are copied to students and never run.
    """
    if model == "demo":
        return DEMO_TEACHER
    directory = Path(model).expanduser()
    if directory.is_dir():
        return directory
    if directory.exists():
        raise InputError(f"model {model} is a file; give the directory with config.json and the weights")
    if not (reference := parse_hub_reference(model)):
        raise InputError(
            f"model {model} is not a directory, a hub id such as inclusionAI/LLaDA2.0-mini, or demo"
        )
    repo_id, revision = reference
    commit = resolve_commit(repo_id, "model", revision)
    directory = _download(repo_id, commit, [*_METADATA_PATTERNS, *(["*.py"] if code else [])])
    if weights:
        Architecture.from_file(directory / "config.json")  # reject it before fetching tens of gigabytes
        _download(repo_id, commit, ["*.safetensors"])
    return directory


def _download(repo_id: str, commit: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with translate_hub_errors(repo_id, "model"):
        return Path(snapshot_download(repo_id, revision=commit, allow_patterns=patterns))
