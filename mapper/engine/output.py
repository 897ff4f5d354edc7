"""The output folder: what an earlier run left there, and what this one may replace.

`run.json` is removed before the rasters change and written after, so it exists only beside a whole
product. Until then the earlier product stays as it was. Rasters that lack the cells of unreadable files
have `incomplete.json` in its place.
"""

import re
from collections.abc import Sequence
from typing import Any

from mapper.engine.job import WORK_FOLDER, Job
from mapper.errors import InputError, listing
from mapper.grid import Box
from mapper.lidar.archive import Findings
from mapper.lidar.catalog import Source
from mapper.storage import Location, digest

PRODUCT_FORMAT = "mapper-product"
PRODUCT_VERSION = 1
# A record is a file that anyone can edit, so it cannot have anything else deleted.
_OWN_NAME = re.compile(r"map\.zarr|cog/\w+\.tif")

Record = dict[str, Any]


class Output:
    def __init__(self, job: Job, files: Sequence[Source], names: Sequence[str], *, overwrite: bool) -> None:
        """Claim the folder for the rasters `names`, or refuse without changing it."""
        self._job, self._names = job, list(names)
        self._folder = job.output
        self._finished_file = job.output / "run.json"
        self._pending_file = job.output / WORK_FOLDER / "pending.json"
        self._incomplete_file = job.output / "incomplete.json"
        self._findings_file = job.work / "findings.json"
        self.staging = job.work / "staging"
        self._folder.require_writable()
        self.finished, pending = _read_record(self._finished_file), _read_record(self._pending_file)
        incomplete = _read_record(self._incomplete_file)
        self._owned = {
            name
            for record in (self.finished, incomplete, pending)
            for name in (record or {}).get("outputs", ())
            if _OWN_NAME.fullmatch(name)
        }
        for name in names:
            if name not in self._owned and (self._folder / name).exists():
                raise _foreign(self._folder / name)
        paths = [str(file.location) for file in files]
        resumes = pending is not None and pending["recipe"] == job.recipe
        if not overwrite:
            self._check_continues(self.finished, "a product", paths, whole=True)
            if pending and (job.output / WORK_FOLDER / pending["work"] / "parts").children():
                self._check_continues(pending, "an unfinished run", paths, whole=False)
        elif not resumes:
            job.work.remove()
        self._inputs = [_describe(file) for file in files]
        self._afresh = overwrite

    def _check_continues(self, record: Record | None, what: str, paths: list[str], *, whole: bool) -> None:
        if record is None:
            return
        remedy = "Add --overwrite to replace it, or choose another output."
        if other := [key for key, value in self._job.recipe.items() if record["recipe"].get(key) != value]:
            raise InputError(f"{self._folder} holds {what} that differs in: {', '.join(other)}. {remedy}")
        earlier = {file["path"] for file in record["inputs"]}
        removed = sorted(earlier.difference(paths))
        # An unfinished run may go on without a file, which is how a damaged one is left out.
        if removed and (whole or len(removed) == len(earlier)):
            raise InputError(f"{self._folder} holds {what} from files not given now: {listing(removed)}. {remedy}")

    def is_current(self) -> bool:
        """Whether the folder already holds the whole product of these very files."""
        return (
            not self._afresh
            and self.finished is not None
            and self.finished["inputs"] == self._inputs
            and all((self._folder / name).exists() for name in self._names)
        )

    def _record(self, outputs: Sequence[str]) -> Record:
        return {
            "format": PRODUCT_FORMAT,
            "format_version": PRODUCT_VERSION,
            "recipe": self._job.recipe,
            "work": self._job.work.name,
            "outputs": list(outputs),
            "inputs": self._inputs,
        }

    def begin(self) -> None:
        self._pending_file.write_json(self._record(sorted(self._owned)))

    def abandon(self) -> None:
        """Forget a run that can never give a product."""
        if not self._incomplete_file.exists():
            if not self.finished or self.finished["work"] != self._job.work.name:
                self._job.work.remove()
            self._pending_file.remove()

    def earlier_findings(self) -> Findings:
        stored = self._findings_file.read_json() if self._findings_file.exists() else {}
        return Findings(
            {key: Box(*box) for key, box in stored.get("boxes_mm", {}).items()},
            {key: tuple(days) for key, days in stored.get("days", {}).items()},
            stored.get("grounded", {}),
        )

    def keep(self, findings: Findings) -> None:
        """Faults are not kept, since one may pass with no change to its file."""
        if findings:
            self._findings_file.write_json({name: getattr(findings, name) for name in ("boxes_mm", "days", "grounded")})

    def publish(self, results: Record, part_keys: Sequence[str], *, whole: bool) -> None:
        """Put the staged rasters in place of the earlier ones, and delete the work that is now stale."""
        self._pending_file.write_json(self._record(sorted(self._owned.union(self._names))))
        self._finished_file.remove()
        self._incomplete_file.remove()
        for name in self._owned:
            (self._folder / name).remove()
        for name in self._names:
            (self.staging / name).move_to(self._folder / name)
        if not whole:  # all work stays, for when the files are mended
            self._incomplete_file.write_json(results | self._record(self._names))
            return
        self._finished_file.write_json(results | self._record(self._names))
        wanted = set(part_keys)
        stale = [part for part in self._job.parts.children() if part.name not in wanted]
        stale += [place for place in self._job.work.parent.children() if place.name != self._job.work.name]
        for place in (*stale, self._job.strips, self.staging):
            place.remove()


def _describe(source: Source) -> Record:
    """All that decides what a file adds to a map."""
    named = source.named
    told = {"survey": named.survey, "year": str(named.year), "order": named.survey and named.order}
    return {
        "path": str(source.location),
        "fingerprint": source.fingerprint,
        "points": source.header.points,
        "read_as": source.georeference and str(source.georeference),
        "delivery": digest(source.georeference, named.delivery.ground, told),
    }


def _foreign(place: Location) -> InputError:
    return InputError(f"{place} was not written by mapper, so it stays. Move it, or choose another output.")


def _read_record(file: Location) -> Record | None:
    if not file.exists():
        return None
    try:
        record = file.read_json()
    except ValueError as error:
        raise _foreign(file) from error
    if not isinstance(record, dict) or record.get("format") != PRODUCT_FORMAT:
        raise _foreign(file)
    if record["format_version"] > PRODUCT_VERSION:
        raise InputError(f"{file} was written by a newer mapper. Upgrade, or choose another output.")
    return record
