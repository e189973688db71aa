"""The `d3gen` command. Each command imports what it needs when it runs, so that start-up stays quick."""

import io
import sys
from collections import Counter
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from d3gen.errors import D3genError, InputError
from d3gen.utils.formatting import print_message

COMMANDS = (
    "generate", "status", "merge", "verify", "show", "report", "export", "distill", "eval", "bench", "doctor"
)  # fmt: skip


class StrictCommand(TyperCommand):
    """Rejects a repeated single-value option, of which typer would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, provided = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(provided).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise InputError(f"{' / '.join(option.opts)} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def print_version(
        version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    ) -> None:
        """Verified unmasking trajectories from block-diffusion language models."""
        if version:
            print("d3gen", import_module("importlib.metadata").version("d3gen"))
            raise typer.Exit

    for name in names:
        app.command(name, cls=StrictCommand)(import_module(f"d3gen.commands.{name}").run_command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a question may hold what the locale cannot encode
    requested = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    try:
        build_app(requested or COMMANDS)(prog_name="d3gen")
    except (D3genError, OSError) as error:
        print_message(str(error))
        sys.exit(error.exit_status if isinstance(error, D3genError) else 1)
