"""Progress and warnings on standard error: bars on a terminal, and occasional dated lines in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from rich import progress as bars
from rich.console import Console

from mapper.progress import Listener, Progress

# A long stage is logged less often, so that days make a few hundred lines.
_LOG_EVERY_S, _LOG_AT_LEAST_EVERY_S, _LOG_SHARE = 10.0, 600.0, 0.1


def describe(event: Progress, elapsed_s: float) -> str:
    """The amount done, the rate and the time left.

    >>> describe(Progress("Mapping", 6_000_000, 60_000_000, "points"), 2.0)
    '6.0 of 60.0 million points, 3.0 million points/s, 0:00:18 left'
    """
    in_points = event.unit == "points"
    if in_points:
        text = f"{event.done / 1e6:,.1f} of {event.total / 1e6:,.1f} million points"
    else:
        text = f"{event.done:,} of {event.total:,} {event.unit}"
    if event.done and elapsed_s > 0:
        rate = event.done / elapsed_s
        if in_points:
            text += f", {rate / 1e6:,.{1 if rate >= 1e6 else 3}f} million points/s"
        if event.done < event.total:
            text += f", {timedelta(seconds=round((event.total - event.done) / rate))} left"
    return text


class _Display(logging.Handler):
    def __init__(self, bar: bars.Progress) -> None:
        super().__init__(logging.INFO)
        self._said: set[str] = set()
        self._bar = bar
        self._started = self._logged = time.monotonic()
        self._task: bars.TaskID | None = None

    def _print(self, text: str) -> None:
        if self._bar.disable:
            text = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S%z} {text}"
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        text = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if text not in self._said:
            self._said.add(text)
            self._print(text)

    def update(self, event: Progress) -> None:
        now = time.monotonic()
        if self._task is None or event.done == 0:
            self._started = self._logged = now
            self._task = self._bar.add_task(event.stage, total=event.total, detail="")
        detail = describe(event, now - self._started)
        self._bar.update(self._task, completed=event.done, detail=detail)
        pause_s = min(max(_LOG_SHARE * (now - self._started), _LOG_EVERY_S), _LOG_AT_LEAST_EVERY_S)
        if self._bar.disable and (now - self._logged >= pause_s or event.done == event.total):
            self._logged = now
            self._print(f"{event.stage}: {detail}")


@contextmanager
def showing_progress() -> Iterator[Listener]:
    console = Console(stderr=True)
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}"),
        bars.BarColumn(bar_width=None),
        bars.TextColumn("{task.fields[detail]}"),
    )
    bar = bars.Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4)
    display, log = _Display(bar), logging.getLogger("mapper")
    log.addHandler(display)
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        with bar:
            yield display.update
    finally:
        log.removeHandler(display)
        log.propagate = True
        log.setLevel(logging.NOTSET)
