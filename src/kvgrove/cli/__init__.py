"""The `kvgrove` command: its subcommands, and how each way of failing ends."""

import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import kvgrove
from kvgrove.cli import cache, chat, doctor, generate, score, serve
from kvgrove.cli.label import commands as label
from kvgrove.cli.status import report
from kvgrove.errors import Error
from kvgrove.frontend import default_kernels
from kvgrove.system import write_utf8_to_pipes

FAILED, BAD_INPUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 130, 141

# These mean that the user named a wrong path. Any other OSError is the machine's fault.
_BAD_PATH = {
    errno.ENOENT,
    errno.EEXIST,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.EACCES,
    errno.ELOOP,
    errno.ENAMETOOLONG,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if sys.platform == "win32":
        write_utf8_to_pipes()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can write any character.
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: report("warning", message)
        try:
            status = _run(arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return INTERRUPTED
        except Error as error:
            report("error", error)
            return FAILED if type(error) is Error else BAD_INPUT  # Its subclasses name the input.
        except OSError as error:
            if _is_closed_pipe(error):
                _discard_stdout()
                return PIPE_CLOSED
            report("error", f"{error.filename}: {error.strerror}." if error.filename else error)
            return BAD_INPUT if error.errno in _BAD_PATH else FAILED
    return status


def _run(arguments: Sequence[str] | None) -> int:
    try:
        # Left to take them itself, Typer would expand * and %NAME% in a prompt on Windows.
        build_app()(sys.argv[1:] if arguments is None else arguments, prog_name="kvgrove")
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):  # Typer reports that as a failure.
            raise end.__context__ from None
        return int(end.code or 0)
    return 0


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Run a language model that never computes the same prefix twice.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_before_any_command)
    labelling = label.ask, label.fit, label.fill
    for command in (generate.generate, chat.chat, score.score, *labelling, serve.serve):
        app.command()(command)
    app.command()(doctor.doctor)
    app.add_typer(cache.app, name="cache")
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvgrove {kvgrove.__version__}, with {default_kernels()} kernels")
        raise typer.Exit


def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, help="Show the version and the kernels."
        ),
    ] = False,
) -> None:
    pass


def _is_closed_pipe(error: OSError) -> bool:
    on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return on_windows or isinstance(error, BrokenPipeError)


def _discard_stdout() -> None:
    """Keep the interpreter's last flush from complaining about the closed pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
