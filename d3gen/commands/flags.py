"""Command-line flags derived from the fields of a pydantic model, so that each setting is declared once."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from d3gen.config import format_flag

_METAVARS = {int: "INTEGER", float: "FLOAT", Path: "PATH"}


def add_flags[Command: Callable[..., None]](
    model: type[BaseModel], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Fill a command's **flags: None where a flag is not given, else its text, for the model to parse."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
        # Each flag is in the help panel of the class that declares it. The model's own fields come first.
        owners = {name: base for base in model.__mro__ for name in inspect.get_annotations(base)}
        names = sorted(model.model_fields, key=lambda name: owners[name] is not model)
        parameters += [
            _create_parameter(name, model, owners[name]) for name in names if only is None or name in only
        ]
        command.__dict__["__signature__"] = signature.replace(parameters=parameters)
        command.__annotations__ = {item.name: item.annotation for item in parameters}
        return command

    return decorate


def _create_parameter(name: str, model: type[BaseModel], owner: Any) -> inspect.Parameter:
    field = model.model_fields[name]
    description, is_switch = field.description or "", field.annotation is bool
    if not is_switch and not field.is_required() and field.default not in (None, ()):
        items = field.default if isinstance(field.default, tuple) else [field.default]
        description += f" Default: {', '.join(map(str, items))}"
    is_repeatable = isinstance(extra := field.json_schema_extra, dict) and extra.get("repeatable")
    option = typer.Option(
        *([] if is_switch else [format_flag(name)]),
        help=description,
        metavar=None if is_switch else "DATA" if is_repeatable else _get_metavar(field.annotation),
        show_default=False,
        rich_help_panel=owner.model_config.get("title"),
    )
    value_type: Any = bool if is_switch else list[str] if is_repeatable else str
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _get_metavar(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "|".join(arguments) if len(arguments) <= 4 else "NAME"
    if origin:  # a tuple, an optional or an annotated type
        return _get_metavar(arguments[0]) + (",..." if origin is tuple else "")
    return _METAVARS.get(annotation, "TEXT")
