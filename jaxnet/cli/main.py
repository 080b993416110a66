"""The entry point: the list of commands, and how a failure reaches the user."""

import contextlib
import os
import shutil
import sys
import warnings
from collections.abc import Sequence

import platformdirs
import typer

from jaxnet.cli.analyze import analyze
from jaxnet.cli.capacity import capacity
from jaxnet.cli.drift import drift
from jaxnet.cli.tune import tune
from jaxnet.cli.validate import validate
from jaxnet.core.errors import JaxnetError

COMMANDS = (capacity, drift, tune, analyze, validate)
INTERRUPTED = 130
_LARGEST_CACHE = 2**30  # bytes of compiled programs

# Plain help, because importing rich would double the time that `--help` takes.
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in COMMANDS:
    app.command()(command)


@app.callback()
def jaxnet() -> None:
    """Simulate, analyse and tune attractor neural networks, beside their theory."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. An expected failure is one line on stderr."""
    if arguments is None:
        _configure_process()
        if (status := main(sys.argv[1:])) == INTERRUPTED:
            # Python would wait for the cells in flight, only to discard them.
            print("jaxnet: interrupted.", file=sys.stderr, flush=True)
            os._exit(status)
        return status
    try:
        return app(list(arguments) or ["--help"], prog_name="jaxnet", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See --help.", status=2)
    except (JaxnetError, OSError, MemoryError) as error:
        return _fail(str(error) or type(error).__name__, status=1)


def _configure_process() -> None:
    """Keep compiled programs between runs, draw without a display, and warn in one line."""
    cache = platformdirs.user_cache_path("jaxnet") / "compiled"
    with contextlib.suppress(OSError):  # another run may be clearing it too
        if sum(file.stat().st_size for file in os.scandir(cache)) > _LARGEST_CACHE:
            shutil.rmtree(cache)
    # An error inside a compiled program is raised through the CPU.
    if (platforms := os.environ.get("JAX_PLATFORMS")) and "cpu" not in platforms:
        os.environ["JAX_PLATFORMS"] = f"{platforms},cpu"
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("MPLBACKEND", "Agg")
    # Beside shared cells lies only a second copy of each run's dataset.
    warnings.filterwarnings("ignore", r"jaxnet-results.cells.*held another result")
    warnings.formatwarning = lambda message, *_, **__: f"jaxnet: warning: {message}\n"


def _fail(message: str, *, status: int) -> int:
    print("jaxnet:", *message.split(), file=sys.stderr)
    return status
