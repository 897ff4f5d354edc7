"""A fitted model and its folder: `model.json`, and beside it the draws as plain arrays."""

import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from mapper.cells.measurements import Measurements
from mapper.errors import InputError
from mapper.models.prediction import Prediction
from mapper.models.regression.posterior import Posterior
from mapper.models.sites import Sites
from mapper.settings import Settings
from mapper.storage import Location, digest

MODEL_FORMAT = "mapper-model"
MODEL_VERSION = 1
# A target names layers and files.
TARGET_NAME = re.compile(r"^[a-z][a-z0-9_]{0,63}$")
_CARD, _DRAWS = "model.json", "draws.npz"


class Card(BaseModel):
    """All of a model but its draws."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["hbm"] = "hbm"
    targets: tuple[Annotated[str, StringConstraints(pattern=TARGET_NAME.pattern)], ...]
    settings: Settings
    footprint_m: int = Field(ge=1)
    """The side of a square with the plots' median area."""
    density_per_m2: float
    """The plots' median."""
    fit: dict[str, dict[str, Any]]
    """For each target: the number of plots, convergence, and validation scores."""
    sites: Sites


@dataclass(frozen=True)
class Model:
    card: Card
    posteriors: dict[str, Posterior]

    @property
    def targets(self) -> tuple[str, ...]:
        return self.card.targets

    def predict(self, footprints: Measurements, sites: NDArray[np.int64], seed: int) -> dict[str, Prediction]:
        """See `Posterior.predict`."""
        return {
            target: self.posteriors[target].predict(footprints, sites, (seed, number))
            for number, target in enumerate(self.targets)
        }

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {f"{t}.{name}": array for t in self.targets for name, array in self.posteriors[t].arrays().items()}

    def _draws_hash(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self._arrays().values())).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that can change a prediction."""
        return digest(self.card.model_dump(mode="json", exclude={"fit"}), self._draws_hash())

    def save(self, folder: Location) -> None:
        with (folder / _DRAWS).create() as stream:
            np.savez(stream, **self._arrays())  # type: ignore[arg-type]
        stamp = {"format": MODEL_FORMAT, "format_version": MODEL_VERSION, "draws_sha256": self._draws_hash()}
        (folder / _CARD).write_json(stamp | self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, folder: Location) -> "Model":
        if folder.name == _CARD:
            folder = folder.parent
        stored = _read_card(folder)
        if stored is None:
            raise InputError(f"{folder} is not a model: it has no {_CARD} from mapper. Make one with `mapper fit`.")
        if stored.get("format_version") != MODEL_VERSION:
            raise InputError(f"{folder} was made by a newer mapper. Upgrade to use it.")
        fault = InputError(f"The model in {folder} is damaged or incomplete. Copy it again, or fit it again.")
        try:
            card = Card.model_validate(stored)
            with np.load(io.BytesIO((folder / _DRAWS).read_bytes()), allow_pickle=False) as arrays:
                posteriors = {
                    t: Posterior.from_arrays(
                        {k.removeprefix(f"{t}."): arrays[k] for k in arrays if k.startswith(f"{t}.")}
                    )
                    for t in card.targets
                }
        except (ValidationError, OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise fault from error
        model = cls(card, posteriors)
        if model._draws_hash() != stored.get("draws_sha256"):
            raise fault
        return model


def _read_card(folder: Location) -> dict[str, Any] | None:
    try:
        stored = (folder / _CARD).read_json()
    except (OSError, ValueError):
        return None
    return stored if isinstance(stored, dict) and stored.get("format") == MODEL_FORMAT else None


def claim_model_folder(folder: Location, other_files: list[str], *, overwrite: bool) -> None:
    """Refuse, before any work, a folder in which saving would destroy something."""
    folder.require_writable()
    if _read_card(folder) is None:
        for name in (_CARD, _DRAWS, *other_files):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not part of a model, so it stays. Choose another output.")
    elif not overwrite:
        raise InputError(f"{folder} already holds a model. Add --overwrite to replace it, or choose another output.")
