"""Use HTTP and object stores with time-outs and retries, which their libraries lack or set very high."""

import io
import os
import time
from collections.abc import Callable

from mapper.errors import InputError

_TIMEOUT_S = 60
# A server that has never answered is likely a mistyped one. One that has gets about ten minutes to come back.
_FIRST_RETRIES, _LATER_RETRIES = 3, 24
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30
_FIRST_BLOCK, _LARGEST_BLOCK = 1 << 16, 1 << 24
_answered: set[str] = set()


def _setting(name: str, default: int) -> float:
    """From the environment, since workers inherit that."""
    text = os.environ.get(name, str(default))
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{name} must be a number, not {text!r}.")
    return float(text)


def request[T](call: Callable[..., T], name: str, requests: float) -> T:
    """Call a method of an asynchronous fsspec file system, which has the time of this many requests.

    Errors give the URL `name`, and never the library's own text, which may hold a signature.
    """
    server = "/".join(name.split("/")[:3])
    timeout_s = _setting("MAPPER_TIMEOUT_S", _TIMEOUT_S) * requests
    retries = int(_setting("MAPPER_RETRIES", _LATER_RETRIES if server in _answered else _FIRST_RETRIES))
    for attempt in range(retries + 1):
        time.sleep(attempt and min(_FIRST_PAUSE_S * 3 ** (attempt - 1), _LONGEST_PAUSE_S))
        try:
            answer = call(timeout=timeout_s)
        except Exception as error:  # aiohttp and botocore share no base class
            # fsspec reports any failure to describe an HTTP file as a missing file, with the truth as its cause.
            wrapped = type(error.__cause__).__module__.startswith(("aiohttp", "botocore"))
            cause = error.__cause__ if wrapped and error.__cause__ else error
            response = getattr(cause, "response", None) or {}
            status = getattr(cause, "status", response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
            if isinstance(cause, FileNotFoundError) or status in (404, 410):
                raise FileNotFoundError(0, "the server has no such file", name) from None
            if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(cause).__name__:
                raise PermissionError(0, "the server refuses access; check the credentials", name) from None
            fault = f"no answer in {timeout_s:g} s" if isinstance(cause, TimeoutError) else type(cause).__name__
        else:
            _answered.add(server)
            return answer
    raise ConnectionError(0, f"{f'status {status}' if status else fault}, in {retries + 1} tries", name)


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
