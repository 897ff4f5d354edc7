"""The command line: parse, call the Python API, and show progress and results."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
from typing import cast

from mapper.errors import IncompleteError, InputError


def main() -> None:
    """A user's mistake is one message and status 2. An incomplete product is status 1."""
    # Loading the libraries makes a million lasting objects, which the collector would search many times, and at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Each copy of OpenBLAS would keep a thread spinning on every core for a while after it loads.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    from mapper.cli.arguments import spread_lists
    from mapper.cli.commands import app

    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # for R² in an ASCII log
    # These log tracebacks of a lost scheduler, which the run reports in one line.
    for name in ("distributed.batched", "distributed.client"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)
    # A batch system ends a job in this way, which must stop the workers and free the output as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app(spread_lists(sys.argv[1:]), prog_name="mapper")
    except (InputError, IncompleteError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        fault = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"Error: {fault}. Once that is mended, the same command resumes.", file=sys.stderr)
        sys.exit(1)
