"""The ``mlpfuse`` command."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import typer

COMMANDS = ("explain", "profile", "show", "bench", "doctor")


def _with_short_errors(command: Callable[..., Any]) -> Callable[..., Any]:
    """Bad arguments and bad files get one line. Anything else is a bug, and keeps its traceback."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer exits quietly on this.
        except (ValueError, OSError) as error:
            typer.echo(f"mlpfuse: {' '.join(str(error).split())}", err=True)
            raise typer.Exit(1) from None

    return run


def build_app() -> typer.Typer:
    app = typer.Typer(
        name="mlpfuse",
        help="Run the small MLPs of a PyTorch model as fused GPU kernels, where that is faster.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        if importlib.util.find_spec(f"{__name__}.{name}"):
            app.command(name)(
                _with_short_errors(getattr(importlib.import_module(f"{__name__}.{name}"), name))
            )
    return app


def main() -> None:
    build_app()(prog_name="mlpfuse")
