"""Files and folders through fsspec, with writes that are whole or absent."""

import hashlib
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mapper.errors import InputError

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
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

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
        return self.fs.open(self.path, "rb")

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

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

    def write_json(self, value: object) -> None:
        self.write_bytes(json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")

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
