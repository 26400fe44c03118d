"""The command line: parse, call, print. Nothing here imports PyTorch until a command runs."""

import gc
import os
import signal
import sys
from typing import NoReturn

import typer

from mirada.cli.app import app
from mirada.cli.terminal import complain
from mirada.errors import MiradaError, first_line

INTERRUPTED, PIPE_CLOSED = 130, 141


def main() -> NoReturn:
    for stream in (sys.stdin, sys.stdout):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace" if stream is sys.stdout else "strict")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished rows are kept then too
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        terminals = [number for number in (1, 2) if os.isatty(number)]
        signal.signal(signal.SIGHUP, lambda *_: _hang_up(terminals))
    status = run(sys.argv[1:])
    gc.freeze()  # the system takes the memory back faster than a last collection would
    sys.exit(status)


def _hang_up(terminals: list[int]) -> None:
    """Stop as for SIGTERM. Writing to a terminal that has closed would fail, in the middle of saving."""
    for number in terminals:
        if not os.isatty(number):
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
    signal.raise_signal(signal.SIGTERM)


def run(arguments: list[str]) -> int:
    try:
        status = app(arguments or ["--help"], prog_name="mirada", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains at its last flush
        return PIPE_CLOSED
    except SystemExit as error:  # how Typer passes on a closed pipe that it saw first
        if not isinstance(error.__context__, BrokenPipeError):
            raise
        return PIPE_CLOSED
    except typer.TyperException as error:
        complain(" ".join(error.format_message().split()))
        return 2
    except MiradaError as error:
        complain(str(error))
    except MemoryError:
        complain("Out of memory; try a smaller model or input")
    except OSError as error:
        complain(f"{error.filename}: {first_line(error)}" if error.filename else first_line(error))
    return 1
