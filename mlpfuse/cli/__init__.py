"""The ``mlpfuse`` command."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import typer

from mlpfuse.cli import doctor, explain, profile, show
from mlpfuse.cli.bench import command as bench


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
    for command in (explain.explain, profile.profile, show.show, bench.bench, doctor.doctor):
        app.command()(_with_short_errors(command))
    return app


def main() -> None:
    build_app()(prog_name="mlpfuse")
