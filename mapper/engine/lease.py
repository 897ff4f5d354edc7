"""One run at a time on an output, on any storage and with no trust in clocks.

A run writes a claim, and holds the output if it then lists no other. It rewrites its status every few seconds.
Another run that sees no such change for long removes the claim, and the first, should it wake, finds that and stops.
"""

import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import psutil

from mapper.engine.workspace import WORK_FOLDER
from mapper.errors import IncompleteError, InputError
from mapper.storage import Location

BEAT_S, EXPIRY_S = 3.0, 30.0
STATUS_NAME, _CLAIM_PREFIX = "status.json", "claim-"
_LAST_WORDS_S = 3

Record = dict[str, Any]


def is_of_lease(name: str) -> bool:
    """Dotted files are those being written."""
    return name == STATUS_NAME or name.startswith((_CLAIM_PREFIX, "."))


def claims(output: Location) -> dict[Location, Record]:
    """But for those of processes on this machine that have ended."""
    return {file: claim for file, claim in _all_claims(output / WORK_FOLDER).items() if not _has_ended(claim)}


def read_status(output: Location) -> Record:
    return _read(output / WORK_FOLDER / STATUS_NAME)


def _read(file: Location) -> Record:
    with suppress(FileNotFoundError, ValueError):
        return file.read_json()
    return {}


def _all_claims(folder: Location) -> dict[Location, Record]:
    return {folder / name: _read(folder / name) for name in folder.names() if name.startswith(_CLAIM_PREFIX)}


def _machine() -> str:
    """The same only where process ids mean the same."""
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {os.path.basename(os.path.realpath('/proc/self/ns/pid'))}"


def _has_ended(claim: Record) -> bool:
    return claim.get("machine") == _machine() and not psutil.pid_exists(claim["pid"])


class Lease:
    def __init__(self, output: Location, status: Callable[[], Record]) -> None:
        """`status` is called from another thread, for what each beat tells. If that is empty, the earlier stays."""
        self._output, self._status = output, status
        self.claim = output / WORK_FOLDER / f"{_CLAIM_PREFIX}{uuid.uuid4().hex}.json"
        self._confirmed_at, self._is_lost = 0.0, False
        self._released = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        while True:
            self._outlast_others()
            holder = {"host": socket.gethostname(), "pid": os.getpid(), "machine": _machine(), "started": time.time()}
            self.claim.write_json(holder)
            if _all_claims(self.claim.parent).keys() == {self.claim}:
                break
            self.claim.unlink()
            time.sleep(random.random())
        self._confirmed_at = time.time()
        self._beating.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        # If storage is down, the claim is left to expire.
        self._beating.join(_LAST_WORDS_S)

    def _outlast_others(self) -> None:
        status, since = read_status(self._output), time.monotonic()
        while (others := claims(self._output)) and time.monotonic() - since < EXPIRY_S:
            if read_status(self._output) != status:
                other = next(iter(others.values()))
                raise InputError(
                    f"Another run is writing {self._output}: process {other.get('pid')} on {other.get('host')}. "
                    "Wait for it or stop it. `mapper status` shows how far it is."
                )
            time.sleep(BEAT_S / 6)
        for file, claim in _all_claims(self.claim.parent).items():
            if file in others or _has_ended(claim):
                file.unlink()

    def check(self) -> None:
        """Raises if the output is no longer this run's. It costs a request only after a long silence."""
        # By the wall clock, which counts the time that a laptop slept.
        if abs(time.time() - self._confirmed_at) > EXPIRY_S / 2:
            self._confirm()
        if self._is_lost:
            raise IncompleteError(f"Another run took over {self._output} while this one was silent, so it stopped.")

    def _confirm(self) -> None:
        asked_at = time.time()
        self._is_lost |= not self.claim.exists()
        self._confirmed_at = asked_at

    def _beat(self) -> None:
        ends = False
        while not (ends or self._is_lost):
            ends = self._released.wait(BEAT_S)
            with suppress(OSError):  # the run meets the same fault, and reports it
                self._confirm()
                if not self._is_lost:
                    status = self._status() or read_status(self._output)
                    (self.claim.parent / STATUS_NAME).write_json(status | {"updated": time.time()}, compact=True)
        with suppress(OSError):
            self.claim.unlink()
