"""Time a whole command, with every process that it starts."""

import contextlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

MAPPER = str(Path(sys.executable).with_name("mapper"))
_POLL_S = 0.25


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float
    """Of the largest single process."""


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*(vars(cost).values() for cost in costs), strict=True)))


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_mb(pid: int) -> float:
    """The kernel's own high-water mark (Linux), over the process and its descendants."""
    peaks_kb = [0]
    with contextlib.suppress(psutil.Error, OSError):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peaks_kb += [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
    return max(peaks_kb) * 1024 / 1e6


def measure(command: Sequence[str | Path]) -> Cost:
    with tempfile.TemporaryFile() as log:
        cpu_s, started, peak_mb = _children_cpu_s(), time.perf_counter(), 0.0
        process = subprocess.Popen(command, stdout=log, stderr=log)
        with ThreadPoolExecutor(1) as pool:  # a wait with a time-out polls, and so would end late
            ended = pool.submit(process.wait)
            while not wait([ended], _POLL_S).done:
                peak_mb = max(peak_mb, _peak_mb(process.pid))
        if process.wait():
            log.seek(0)
            raise RuntimeError(f"{command[0]} ended with {process.returncode}:\n{log.read().decode()[-2000:]}")
        return Cost(time.perf_counter() - started, _children_cpu_s() - cpu_s, peak_mb)
