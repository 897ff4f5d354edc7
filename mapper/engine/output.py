"""The output folder: what an earlier run left there, and what this one may replace.

`run.json` is removed before the rasters change and written after, so it exists only beside a whole
product. Until then the earlier product stays as it was. Rasters that lack the cells of unreadable files
have `incomplete.json` in its place.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from mapper.engine.lease import Record, is_of_lease
from mapper.engine.workspace import WORK_FOLDER, Workspace
from mapper.errors import InputError, listing
from mapper.products.stored import ZARR_NAME, Product
from mapper.products.writer import Staging, output_names, remove_output
from mapper.storage import Location, digest

PRODUCT_FORMAT = "mapper-product"
PRODUCT_VERSION = 1
# A record is a file that anyone can edit, so it cannot have anything else deleted.
_OWN_NAME = re.compile(r"map\.zarr|cog/\w+\.(tif|qml)|report\.html|stac\.json")


def record_files(output: Location) -> tuple[Location, Location, Location]:
    """Of a whole product, of one that lacks some files, and of a run that has not finished."""
    return output / "run.json", output / "incomplete.json", output / WORK_FOLDER / "pending.json"


class Output:
    def __init__(self, space: Workspace, inputs: list[Record], names: Sequence[str], *, overwrite: bool) -> None:
        """Claim the folder for the outputs `names`, or refuse without changing it."""
        self._space, self._inputs, self._names = space, inputs, list(names)
        self._folder = space.output
        self._finished_file, self._incomplete_file, self._pending_file = record_files(space.output)
        self.finished, incomplete, pending = map(read_record, record_files(space.output))
        self._owned = {
            name
            for record in (self.finished, incomplete, pending)
            for name in (record or {}).get("outputs", ())
            if _OWN_NAME.fullmatch(name)
        }
        for name in names:
            if name not in self._owned and (self._folder / name).holds_data():
                raise _foreign(self._folder / name)
        paths = [file["path"] for file in inputs]
        resumes = pending is not None and pending["recipe"] == space.recipe
        if not overwrite:
            self._check_continues(self.finished, "a product", paths, whole=True)
            if pending and (space.output / WORK_FOLDER / pending["work"] / "parts").names():
                self._check_continues(pending, "an unfinished run", paths, whole=False)
        elif not resumes and not self._only_finishing_differs(pending or self.finished):
            space.scratch.remove()
            space.work.remove()
        self._was_finishing = bool(pending and resumes and pending["inputs"] == self._inputs)
        self._afresh = overwrite

    def _only_finishing_differs(self, record: Record | None) -> bool:
        return record is not None and record["work"] == self._space.work.name and record["recipe"] != self._space.recipe

    def _check_continues(self, record: Record | None, what: str, paths: list[str], *, whole: bool) -> None:
        if record is None:
            return
        remedy = "Add --overwrite to replace it, or choose another output."
        recipe, earlier_recipe = self._space.recipe, record["recipe"]
        if other := [key for key in recipe | earlier_recipe if recipe.get(key) != earlier_recipe.get(key)]:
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

    @property
    def provenance(self) -> Record:
        return {"recipe": self._space.recipe, "inputs": self._inputs}

    def _record(self, outputs: Sequence[str]) -> Record:
        return {
            "format": PRODUCT_FORMAT,
            "format_version": PRODUCT_VERSION,
            "work": self._space.work.name,
            "outputs": list(outputs),
            **self.provenance,
        }

    def begin(self) -> None:
        self._pending_file.write_json(self._record(sorted(self._owned)), compact=True)

    def abandon(self) -> None:
        """Forget a run that can never give a product."""
        if not self._incomplete_file.exists():
            if not self.finished or self.finished["work"] != self._space.work.name:
                self._space.scratch.remove()
                self._space.work.remove()
            self._pending_file.remove()

    def publish(
        self, staging: Staging, results: Record, part_keys: Sequence[str], check: Callable[[], None], *, whole: bool
    ) -> None:
        """Put the staged rasters in place of the earlier ones. `check` is called before each change."""
        space = self._space
        check()
        self._pending_file.write_json(self._record(sorted(self._owned.union(self._names))), compact=True)
        self._finished_file.unlink()
        self._incomplete_file.unlink()
        for name in sorted(self._owned, reverse=True):  # first those that present the rasters
            check()
            remove_output(self._folder / name)
        names = output_names(staging.description, whole=whole)
        staging.publish(names, self._folder, check)
        check()
        if not whole:  # all work stays, for when the files are mended
            self._incomplete_file.write_json(results | self._record(names))
            return
        for name in space.parts.names().difference(part_keys):
            check()
            (space.parts / name).unlink()
        self._finished_file.write_json(results | self._record(self._names))
        self._tidy()

    def _tidy(self) -> None:
        space = self._space
        others = (name for name in space.work.parent.names() - {space.work.name} if not is_of_lease(name))
        for place in (space.scratch, space.staging, *(space.work.parent / name for name in sorted(others))):
            with suppress(OSError):  # a task that runs twice may still be writing there, and the product is whole
                place.remove()


@dataclass(frozen=True)
class Finished:
    """A whole product, as the input of another command."""

    product: Product
    record: Record
    file: Location

    @classmethod
    def open(cls, folder: Location) -> Finished:
        folder = product_folder(folder)
        file, incomplete, pending = record_files(folder)
        if record := read_record(file):
            return cls(Product.open(folder, record), record, file)
        if incomplete.exists() or pending.exists():
            raise InputError(
                f"{folder} is an unfinished product. `mapper status` tells why, and its own command resumes it."
            )
        raise InputError(f"{folder} is not a product: it has no run.json. Name the output of `mapper map`.")

    def as_input(self) -> Record:
        return {"path": str(self.product.folder), "fingerprint": digest(self.record["recipe"], self.record["inputs"])}


def product_folder(place: Location) -> Location:
    return place.parent if place.name in (ZARR_NAME, "run.json") else place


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
