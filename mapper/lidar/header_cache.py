"""Headers that were read before, so that a large or remote archive is cataloged in seconds the second time."""

import os
from collections.abc import Sequence
from contextlib import suppress

import platformdirs

from mapper.lidar.crs_records import CrsRecords
from mapper.lidar.header import Header
from mapper.storage import Location, digest

# Raise this when a header's fields or their checks change.
_FORMAT = 1


class HeaderCache:
    """One file for each archive, known by the folders of its first and last file.

    It holds no path, and may be deleted at any time.
    """

    def __init__(self, files: Sequence[Location]) -> None:
        folder = os.environ.get("MAPPER_CACHE") or platformdirs.user_cache_dir("mapper")
        root = [str(file.parent) for file in (files[0], files[-1])]
        self._file = Location.of(folder) / f"headers-{digest(_FORMAT, root)}.json"
        self._headers: dict[str, Header] = {}
        with suppress(OSError, ValueError, TypeError, LookupError):
            distinct, rows = self._file.read_json()
            records = [CrsRecords(*fields) for fields in distinct]
            self._headers = {
                stamp: Header(
                    kind, name, points, bounds and tuple(bounds), tuple(z), tuple(at), day, firsts, records[i]
                )
                for stamp, (kind, name, points, bounds, z, at, day, firsts, i) in rows.items()
            }

    def get(self, stamp: str) -> Header | None:
        return self._headers.get(stamp)

    def keep(self, headers: dict[str, Header]) -> None:
        """Replace its content. Faults are left out, since they may pass."""
        sound = {stamp: header for stamp, header in headers.items() if stamp and not header.fault}
        if sound.keys() - self._headers.keys():
            numbers: dict[CrsRecords, int] = {}
            rows = {stamp: [*h[:-2], numbers.setdefault(h.records, len(numbers))] for stamp, h in sound.items()}
            with suppress(OSError):  # a read-only home only costs time
                self._file.write_json([list(numbers), rows], compact=True)
