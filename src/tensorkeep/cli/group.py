"""Finding the command to run, and turning its failures into messages and exit codes."""

from __future__ import annotations

import importlib
import io
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import click

from .. import __version__
from ..display.words import printable
from ..errors import CheckpointError
from ..transfer.buffers import collector_paused
from . import commands


class _Commands(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name}").command
        command.name = cmd_name
        return command

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")  # not every terminal can draw lines and bars
        try:
            with collector_paused(), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: complain(message, "warning")
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except KeyboardInterrupt:
            ctx.exit(130)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
            ctx.exit(141)
        except (CheckpointError, OSError) as error:
            complain(error)
        except Exception:  # Python would exit with 1, which here is an answer
            complain(traceback.format_exc(), "internal error")
        ctx.exit(2)


def complain(message: object, kind: str = "error") -> None:
    click.echo(f"{kind}: " + "\n".join(map(printable, str(message).split("\n"))), err=True)


@click.group("tensorkeep", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="tensorkeep")
@click.pass_obj
def group(on_start: Callable[[], object] | None) -> None:
    """Inspect, verify, compare and convert machine-learning checkpoints."""
    if on_start:
        on_start()
