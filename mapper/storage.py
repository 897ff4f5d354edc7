"""Files and folders through fsspec, with writes that are whole or absent."""

import hashlib
import io
import json
import os
import posixpath
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import urljoin, urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mapper.errors import InputError
from mapper.remote import RangedStream, request

PathLike = str | os.PathLike[str]


def digest(*values: object) -> str:
    """A short name for JSON-like values that changes when they do."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Location:
    """A file or folder on any fsspec file system."""

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: PathLike) -> "Location":
        try:
            return cls(*fsspec.url_to_fs(os.fspath(url)))
        except (ValueError, ImportError) as error:
            raise InputError(f"Cannot reach {url}: {error}.") from error

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        """Without the password or signature that a web address may hold."""
        if self.is_web:
            url = urlsplit(self.path)
            return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        return self.url

    @property
    def url(self) -> str:
        """From which `of` makes it again."""
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        return self.path.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return posixpath.basename(urlsplit(self.path).path if self.is_web else self.path)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    def beside(self, name: str) -> "Location":
        """What a path or URL written in this file means. A signed address passes its signature on."""
        if "://" in name:
            return Location.of(name)
        if self.is_web:
            return Location(
                self.fs, urlsplit(urljoin(self.path, name))._replace(query=urlsplit(self.path).query).geturl()
            )
        return Location(self.fs, posixpath.normpath(posixpath.join(self.parent.path, name)))

    def ask(self, method: Callable[..., Any], **keywords: object) -> Any:
        """Call a method of the file system on this path, with time-outs and retries if it is remote."""
        return request(method, self.path, **keywords) if self.fs.async_impl else method(self.path, **keywords)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    def resolve(self) -> "Location":
        """Follow links, so that one file has one name."""
        return Location(self.fs, os.path.realpath(self.path)) if self.is_local else self

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    def children(self) -> list["Location"]:
        paths = self.fs.ls(self.path, detail=False) if self.is_folder() else []
        return [Location(self.fs, path) for path in sorted(paths)]

    def remove(self) -> None:
        if self.exists():
            self.fs.rm(self.path, recursive=True)

    def move_to(self, target: "Location") -> None:
        target.remove()
        self.fs.makedirs(target.parent.path, exist_ok=True)
        self.fs.mv(self.path, target.path, recursive=True)

    def open(self) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        if not self.fs.async_impl:
            return self.fs.open(self.path, "rb")
        if (size := self.ask(self.fs.info)["size"]) is None:
            return io.BytesIO(self.read_bytes())
        return io.BufferedReader(
            RangedStream(lambda start, end: self.ask(self.fs.cat_file, start=start, end=end), size)
        )

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        data = self.ask(self.fs.cat_file, start=start, end=end)
        # A server that ignores ranges sends the whole file.
        return data[start:end] if start is not None and end is not None and len(data) > end - start else data

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    @contextmanager
    def create(self) -> Iterator[BinaryIO]:
        """Open for writing. The file appears under its name only if the block ends without an error."""
        self.fs.makedirs(self.parent.path, exist_ok=True)
        partial = self.parent / f".{uuid.uuid4().hex}.partial"
        try:
            with self.fs.open(partial.path, "wb") as stream:
                yield stream
            self.fs.mv(partial.path, self.path)
        finally:
            partial.remove()

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    def write_json(self, value: object, *, compact: bool = False) -> None:
        self.write_bytes(json.dumps(value, indent=None if compact else 1, allow_nan=False).encode() + b"\n")

    def require_writable(self) -> None:
        """Make this folder, so that a run fails before its work and not after."""
        probe = self / f".{uuid.uuid4().hex}.probe"
        try:
            probe.write_bytes(b"")
            probe.remove()
        except OSError as error:
            raise InputError(
                f"Cannot write in the folder {self}: {error.strerror or error}. "
                "Choose another output, or change its permissions."
            ) from error
