"""Repositories on the Hugging Face Hub, addressed by commit so that an upstream push changes nothing."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from d3gen.errors import InputError

type RepoType = Literal["model", "dataset"]


def parse_hub_reference(name: str | Path) -> tuple[str, str | None] | None:
    """(repo_id, revision) of `owner/name` or `owner/name@revision`; None for a path or any other text."""
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@(\S+))?", str(name))
    return (match[1], match[2]) if match and not Path(name).exists() else None


@contextmanager
def translate_hub_errors(repo_id: str, repo_type: RepoType) -> Iterator[None]:
    """Report a failed request as one message, without the client's warning for each retry."""
    from huggingface_hub.utils import logging as hub_logging

    verbosity = hub_logging.get_verbosity()
    hub_logging.set_verbosity(logging.ERROR if verbosity == logging.WARNING else verbosity)
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the client, httpx, Xet and fsspec share no base class
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(
            f"{repo_type} {repo_id} is not a directory, so it was taken for a hub id, and the download "
            f"failed (the same command retries it, and keeps the complete files): {cause}"
        ) from error
    finally:
        hub_logging.set_verbosity(verbosity)


def resolve_commit(repo_id: str, repo_type: RepoType, revision: str | None) -> str:
    """The commit of a branch or tag, from the cache if the hub is unreachable. A commit needs no request."""
    from huggingface_hub import resolve_revision

    with translate_hub_errors(repo_id, repo_type):
        return resolve_revision(repo_id, repo_type=repo_type, revision=revision).resolved


def list_cached_snapshots(repo_id: str, repo_type: RepoType) -> list[Path]:
    """Snapshot directories in the local cache, newest first. The name of each is its commit."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    directory = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type=repo_type))
    return sorted(directory.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
