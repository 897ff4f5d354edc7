"""Files and folders through fsspec, with writes that are whole or absent."""

import glob
import hashlib
import io
import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, cast
from urllib.parse import urljoin, urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from mapper.errors import InputError
from mapper.remote import RangedStream, request

PathLike = str | os.PathLike[str]
# A listing, copy or removal of a country's files takes the time of many requests, and an upload one for these bytes.
BULK_REQUESTS, _REQUEST_BYTES = 60, 50_000_000
_COPIED_BYTES = 16 << 20
_SECRETS = re.compile(r"(?<=://)[^/]*@|\?[^/]*=.*")


def digest(*values: object) -> str:
    """A short name for JSON-like values that changes when they do."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def without_secrets(url: str) -> str:
    """Drop the password or signature that an address may hold.

    >>> without_secrets("https://me:word@host/a.laz?signature=1")
    'https://host/a.laz'
    """
    return _SECRETS.sub("", url) if "://" in url else url


@dataclass(frozen=True, repr=False, slots=True)
class Location:
    """A file or folder on any fsspec file system."""

    fs: fsspec.AbstractFileSystem
    path: str

    @classmethod
    def of(cls, url: PathLike) -> Location:
        text = os.fspath(url)
        # s3fs would hold ten pieces of an upload at once, and ask a file's size before reading it.
        options = {"max_concurrency": 1} if text.startswith(("s3://", "s3a://")) else {}
        try:
            # Other processes write in the same folders, so a kept listing would be false.
            return cls(*fsspec.url_to_fs(text, use_listings_cache=False, **options))
        except (ValueError, ImportError) as error:
            raise InputError(f"Cannot reach {without_secrets(text)}: {error}.") from error

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, posixpath.join(self.path, name))

    def __repr__(self) -> str:
        return without_secrets(self.url.partition("?")[0] if self.is_web else self.url)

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

    def beside(self, name: str) -> Location:
        """What a path or URL written in this file means. A signed address passes its signature on."""
        if "://" in name:
            return Location.of(name)
        if self.is_web:
            return Location(
                self.fs, urlsplit(urljoin(self.path, name))._replace(query=urlsplit(self.path).query).geturl()
            )
        return Location(self.fs, posixpath.normpath(posixpath.join(self.parent.path, name)))

    def ask(self, method: Callable[..., Any], *arguments: object, requests: float = 1, **keywords: object) -> Any:
        """Call a method of the file system on this path, with time-outs and retries if it is remote."""
        call = partial(method, self.path, *arguments, **keywords)
        return request(call, str(self), requests) if self.fs.async_impl else call()

    @property
    def parent(self) -> Location:
        return Location(self.fs, posixpath.dirname(self.path))

    def resolve(self) -> Location:
        """Follow links, so that one file has one name."""
        return Location(self.fs, os.path.realpath(self.path)) if self.is_local else self

    def exists(self) -> bool:
        return self.ask(self.fs.exists)

    def holds_data(self) -> bool:
        """As `exists`, but not of an emptied folder, which some object stores go on listing."""
        if self.is_local:
            return self.exists()
        found = self.ask(self.fs.find, detail=True, requests=BULK_REQUESTS)
        return any(entry["type"] == "file" for entry in found.values())

    def is_folder(self) -> bool:
        return self.fs.isdir(self.path)

    def names(self) -> set[str]:
        """Of what is in this folder, if it exists."""
        with suppress(FileNotFoundError, NotADirectoryError):
            paths = self.ask(self.fs.ls, detail=False, requests=BULK_REQUESTS)
            return {path[len(self.path) :].strip("/") for path in paths} - {""}
        return set()

    def files(self) -> set[str]:
        """The paths, from this folder, of the files at any depth in it."""
        return {path[len(self.path) :].strip("/") for path in self.ask(self.fs.find, requests=BULK_REQUESTS)} - {""}

    def remove(self) -> None:
        """A file, or a folder with all that is in it."""
        if self.exists():
            self.ask(self.fs.rm, recursive=True, requests=BULK_REQUESTS)

    def unlink(self) -> None:
        """Remove a file, in one request."""
        with suppress(FileNotFoundError):
            self.ask(self.fs.rm_file)

    def make_folder(self) -> None:
        """An object store needs none, and would make a mistyped bucket."""
        if not self.fs.async_impl:
            self.fs.makedirs(self.path, exist_ok=True)

    def open(self) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        if not self.fs.async_impl:
            return self.fs.open(self.path, "rb")
        if (size := self.ask(self.fs.info)["size"]) is None:
            return io.BytesIO(self.read_bytes())
        stream = RangedStream(lambda start, end: self.ask(self.fs.cat_file, start=start, end=end), size)
        # Python's own size of buffer would fetch far more than a header.
        return io.BufferedReader(stream, 1 << 13)

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        data = self.ask(self.fs.cat_file, start=start, end=end)
        # A server that ignores ranges sends the whole file.
        return data[start:end] if start is not None and end is not None and len(data) > end - start else data

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    @contextmanager
    def create(self, *, durable: bool = True) -> Iterator[BinaryIO]:
        """Open for writing. The file appears under its name only if the block ends without an error.

        A file with checksums of its own need not be `durable`, which is to wait for the disk.
        """
        if self.fs.async_impl:
            # A stream could not be sent again after a fault.
            with tempfile.NamedTemporaryFile(prefix="mapper-") as held:
                yield cast(BinaryIO, held.file)
                held.flush()
                request(partial(self.fs.put_file, held.name, self.path), str(self), 1 + held.tell() // _REQUEST_BYTES)
            return
        self.parent.make_folder()
        unfinished = self.parent / f".{uuid.uuid4().hex}.partial"
        try:
            with open(unfinished.path, "wb") if self.is_local else self.fs.open(unfinished.path, "wb") as stream:
                yield stream
                if durable and self.is_local:
                    stream.flush()
                    os.fsync(stream.fileno())
            (os.replace if self.is_local else self.fs.mv)(unfinished.path, self.path)
        except BaseException as error:
            unfinished.unlink()
            if isinstance(error, OSError) and error.strerror and not error.filename:  # as on a full disk
                error.filename = str(self)
            raise

    def write_bytes(self, data: bytes, *, durable: bool = True) -> None:
        if self.fs.async_impl:
            self.ask(self.fs.pipe_file, data, requests=1 + len(data) // _REQUEST_BYTES)
            return
        with self.create(durable=durable) as stream:
            stream.write(data)

    def copy_from(self, source: Location) -> None:
        """On one disk it is a hard link, which costs neither time nor room."""
        if self.is_local and source.is_local:
            self.parent.make_folder()
            with suppress(OSError):
                os.link(source.path, self.path)
                return
        with source.open() as stream, self.create() as target:
            shutil.copyfileobj(stream, target, _COPIED_BYTES)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as stream:
            while data := stream.read(_COPIED_BYTES):
                digest.update(data)
        return digest.hexdigest()

    def write_json(self, value: object, *, compact: bool = False) -> None:
        self.write_bytes(json.dumps(value, indent=None if compact else 1, allow_nan=False).encode() + b"\n")

    def require_writable(self) -> None:
        """Make this folder, so that a run fails before its work and not after."""
        if self.is_web:
            raise InputError(f"Cannot write to the web address {self}. Choose a folder, or one on s3://.")
        if self.fs.async_impl and glob.has_magic(self.path):  # removing it would remove all that it matches
            raise InputError(f"The name {self} holds *, ? or [. Choose an output without them.")
        probe = self / f".{uuid.uuid4().hex}.probe"
        try:
            probe.write_bytes(b"", durable=False)
            probe.unlink()
        except OSError as error:
            raise InputError(
                f"Cannot write in the folder {self}: {error.strerror or error}. "
                "Choose another output, or change its permissions."
            ) from error
