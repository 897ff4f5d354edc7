"""The output folder: what an earlier run left there, and what this one may replace.

`run.json` is removed before the rasters change and written after, so it exists only beside a whole
product. Until then the earlier product stays as it was. Rasters that lack the cells of unreadable files
have `incomplete.json` in its place.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from mapper.engine.job import WORK_FOLDER, Job
from mapper.engine.lease import Record, is_of_lease
from mapper.errors import InputError, listing
from mapper.grid import Box
from mapper.lidar.archive import Findings
from mapper.lidar.catalog import Source
from mapper.products.writer import Staging, remove_raster
from mapper.storage import Location, digest

PRODUCT_FORMAT = "mapper-product"
PRODUCT_VERSION = 1
# A record is a file that anyone can edit, so it cannot have anything else deleted.
_OWN_NAME = re.compile(r"map\.zarr|cog/\w+\.tif")


def record_files(output: Location) -> tuple[Location, Location, Location]:
    """Of a whole product, of one that lacks some files, and of a run that has not finished."""
    return output / "run.json", output / "incomplete.json", output / WORK_FOLDER / "pending.json"


class Output:
    def __init__(self, job: Job, files: Sequence[Source], names: Sequence[str], *, overwrite: bool) -> None:
        """Claim the folder for the rasters `names`, or refuse without changing it."""
        self._job, self._names = job, list(names)
        self._folder = job.output
        self._finished_file, self._incomplete_file, self._pending_file = record_files(job.output)
        self._findings_file = job.work / "findings.json"
        self.finished, incomplete, pending = map(read_record, record_files(job.output))
        self._owned = {
            name
            for record in (self.finished, incomplete, pending)
            for name in (record or {}).get("outputs", ())
            if _OWN_NAME.fullmatch(name)
        }
        for name in names:
            if name not in self._owned and (self._folder / name).holds_data():
                raise _foreign(self._folder / name)
        paths = [str(file.location) for file in files]
        resumes = pending is not None and pending["recipe"] == job.recipe
        if not overwrite:
            self._check_continues(self.finished, "a product", paths, whole=True)
            if pending and (job.output / WORK_FOLDER / pending["work"] / "parts").names():
                self._check_continues(pending, "an unfinished run", paths, whole=False)
        elif not resumes:
            job.scratch.remove()
            job.work.remove()
        self._inputs = [_describe(file) for file in files]
        self._was_finishing = bool(pending and resumes and pending["inputs"] == self._inputs)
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
        is_current = (
            not self._afresh
            and self.finished is not None
            and self.finished["inputs"] == self._inputs
            and all((self._folder / name).holds_data() for name in self._names)
        )
        if is_current and self._was_finishing:
            self._tidy()
        return is_current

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
        self._pending_file.write_json(self._record(sorted(self._owned)), compact=True)

    def abandon(self) -> None:
        """Forget a run that can never give a product."""
        if not self._incomplete_file.exists():
            if not self.finished or self.finished["work"] != self._job.work.name:
                self._job.scratch.remove()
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

    def publish(
        self, staging: Staging, results: Record, part_keys: Sequence[str], check: Callable[[], None], *, whole: bool
    ) -> None:
        """Put the staged rasters in place of the earlier ones. `check` is called before each change."""
        job = self._job
        check()
        self._pending_file.write_json(self._record(sorted(self._owned.union(self._names))), compact=True)
        self._finished_file.unlink()
        self._incomplete_file.unlink()
        for name in self._owned:
            check()
            remove_raster(self._folder / name)
        staging.publish(self._folder, check)
        check()
        if not whole:  # all work stays, for when the files are mended
            self._incomplete_file.write_json(results | self._record(self._names))
            return
        for name in job.parts.names().difference(part_keys):
            check()
            (job.parts / name).unlink()
        self._finished_file.write_json(results | self._record(self._names))
        self._tidy()

    def _tidy(self) -> None:
        job = self._job
        others = (name for name in job.work.parent.names() - {job.work.name} if not is_of_lease(name))
        for place in (job.scratch, job.staging, *(job.work.parent / name for name in sorted(others))):
            with suppress(OSError):  # a task that runs twice may still be writing there, and the product is whole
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


def read_record(file: Location) -> Record | None:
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
