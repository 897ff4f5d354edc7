"""Read from HTTP and object stores with time-outs and retries, which their libraries lack or set very high."""

import io
import os
import time
from collections.abc import Callable
from typing import TypeVar

from mapper.errors import InputError

T = TypeVar("T")

# From the environment, since workers inherit that.
_DEFAULTS = {"MAPPER_TIMEOUT_S": 60, "MAPPER_RETRIES": 3}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 16, 1 << 22


def _setting(name: str) -> float:
    text = os.environ.get(name, str(_DEFAULTS[name]))
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{name} must be a number, not {text!r}.")
    return float(text)


def request(call: Callable[..., T], *arguments: object, **keywords: object) -> T:
    """Call a method of an asynchronous fsspec file system. No error repeats the URL, which may be signed."""
    timeout_s, retries = _setting("MAPPER_TIMEOUT_S"), int(_setting("MAPPER_RETRIES"))
    for attempt in range(retries + 1):
        time.sleep(attempt and min(_FIRST_PAUSE_S * 3 ** (attempt - 1), _LONGEST_PAUSE_S))
        try:
            return call(*arguments, **keywords, timeout=timeout_s)
        except Exception as error:  # aiohttp and botocore share no base class
            # fsspec reports any failure to describe an HTTP file as a missing file, with the truth as its cause.
            over_http = type(error.__cause__).__module__.startswith("aiohttp")
            cause = error.__cause__ if over_http and error.__cause__ else error
            status = getattr(cause, "status", None)
            if isinstance(cause, FileNotFoundError) or status in (404, 410):
                raise FileNotFoundError(0, "the server has no such file") from None
            if isinstance(cause, PermissionError) or status in (401, 403) or "Credentials" in type(cause).__name__:
                raise PermissionError(0, "the server refuses access; check the credentials") from None
            fault = f"no answer in {timeout_s:g} s" if isinstance(cause, TimeoutError) else type(cause).__name__
    raise ConnectionError(0, f"{f'status {status}' if status else fault}, in {retries + 1} tries")


class RangedStream(io.RawIOBase):
    """A remote file, in blocks that grow while it is read in order."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size = fetch, size
        self._position = self._start = 0
        self._block = b""
        self.failure: OSError | None = None
        """Kept, since the LAZ decoder replaces it with an error of its own."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._block):
            in_order = self._position == self._start + len(self._block)
            length = min(max(4 * len(self._block) * in_order, len(buffer), _FIRST_BLOCK), _LARGEST_BLOCK)
            try:
                self._load(min(length, self._size - self._position))
            except OSError as error:
                self.failure = error
                raise
        data = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _load(self, length: int) -> None:
        block = self._fetch(self._position, self._position + length)
        if len(block) not in (length, self._size):
            raise ConnectionError(0, f"the server sent {len(block):,} bytes where {length:,} were asked for")
        # A server that ignores ranges sends the whole file.
        self._block, self._start = block, 0 if len(block) == self._size else self._position
