"""The generate command as a function."""

import os
import threading
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, overload

from tqdm import tqdm

from d3gen.api.inputs import InputStore
from d3gen.config import read_yaml, validate_settings
from d3gen.errors import InputError
from d3gen.run.job import format_dry_run, load_inputs
from d3gen.run.launch import launch_job
from d3gen.run.reading import Run
from d3gen.run.signals import is_under_torchrun
from d3gen.run.storage.layout import MANIFEST_FILE
from d3gen.run.storage.manifest import read_manifest

type Config = str | os.PathLike[str] | None


@overload
def generate(config: Config = None, *, dry_run: Literal[False] = False, **settings: Any) -> Run: ...
@overload
def generate(config: Config = None, *, dry_run: Literal[True], **settings: Any) -> None: ...
def generate(config: Config = None, *, dry_run: bool = False, **settings: Any) -> Run | None:
    """Decode, verify and merge, as `d3gen generate` does. The same call again resumes the run.

    `config` is a YAML file or a run directory, and `settings` override its keys. `data` and `exclude` may
    also be a `datasets.Dataset`, a DataFrame or a list of dicts, and `verifier` any callable.
    `dry_run` prints the columns, the first prompt and the lengths, and returns None.
    """
    if is_under_torchrun():
        raise InputError("d3gen.generate starts its own workers; under torchrun, run -m d3gen generate")
    # The default lock of the progress bars in `datasets` would start multiprocessing's resource tracker.
    tqdm.set_lock(threading.RLock())
    values = merge_settings(Path(config).expanduser() if config else None, settings)
    if isinstance(values.get("model"), os.PathLike):
        values["model"] = os.fspath(values["model"])
    if not dry_run and not values.get("out"):
        raise InputError("out is not set: give out=, the run directory")
    with closing(InputStore(None if dry_run else Path(values["out"]).expanduser())) as store:
        values |= {name: store.save_sources(values[name]) for name in ("data", "exclude") if name in values}
        validated = validate_settings(values)
        if dry_run:
            print(format_dry_run(load_inputs(validated, weights=False)))
            return None
        launch_job(validated)
        store.adopt_earlier_inputs()
    assert validated.out
    return Run(validated.out.absolute())


def merge_settings(config: Path | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a YAML file or stored in a run directory, under those `overrides` that are not None."""
    if config and (config.is_dir() or config.name == MANIFEST_FILE):
        run_directory = config if config.is_dir() else config.parent
        values = read_manifest(run_directory).settings | {"out": run_directory}
    else:
        values = read_yaml(config) if config else {}
    return values | {name: value for name, value in overrides.items() if value is not None}
