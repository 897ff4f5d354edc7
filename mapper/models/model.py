"""A fitted model and its folder: `model.json`, and beside it the draws and any weights as plain arrays."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from mapper.cells.measurements import Measurements
from mapper.errors import InputError
from mapper.models.applicability import Applicability
from mapper.models.arrays import from_arrays, to_arrays
from mapper.models.kinds import KINDS
from mapper.models.network.card import NetworkCard
from mapper.models.network.voxels import Run
from mapper.models.prediction import Prediction
from mapper.models.sites import SiteMap, Sites, geocentric_m, same_place_m
from mapper.models.target import TargetModel
from mapper.quality import Quality
from mapper.settings import Settings
from mapper.storage import Location, digest

if TYPE_CHECKING:
    from mapper.models.network.architecture import Network

MODEL_FORMAT = "mapper-model"
MODEL_VERSION = 1
# A target names layers and files.
TARGET_NAME = re.compile(r"^[a-z][a-z0-9_]{0,63}$")
TRAINING_FOLDER = ".training"
_CARD, _DRAWS, _WEIGHTS = "model.json", "draws.npz", "weights.safetensors"
# No target can have this name.
_APPLICABILITY = "_applicability"
# Overlapping swaths alone double the density.
_DENSER = 3


class Card(BaseModel):
    """All of a model but its draws and weights."""

    model_config = ConfigDict(frozen=True)

    kind: str = "hbm"
    targets: tuple[Annotated[str, StringConstraints(pattern=TARGET_NAME.pattern)], ...]
    settings: Settings
    predictors: tuple[str, ...] = ()
    """The columns that it reads, if it was fitted on a table and not on lidar."""
    footprint_m: int | None = Field(ge=1)
    """The side of a square with the plots' median area; None for a model of a table."""
    density_per_m2: float | None
    """The plots' median; None for imported weights, and for a model of a table."""
    fit: dict[str, dict[str, Any]]
    """For each target: the number of plots, validation scores, and what its kind has to tell."""
    sites: Sites
    network: NetworkCard | None = None
    earlier_lonlat: tuple[tuple[float, float], ...] = ()
    """Other plots that it has learnt from: those of its calibration, and of the model that it started from."""
    seen_rows: tuple[str, ...] = ()
    """For a model of a table, digests of the predictors of the plots that it has learnt from."""
    flight_months: tuple[int, ...] = ()
    """Of the plots that have a season, as northern months."""

    @property
    def seen_lonlat(self) -> tuple[tuple[float, float], ...]:
        return self.sites.plot_lonlat + self.earlier_lonlat

    def has_seen(self, lonlat: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether each of (n, 2) places is that of a plot that the model has learnt from."""
        from scipy.spatial import KDTree

        distances_m, _ = KDTree(geocentric_m(self.seen_lonlat)).query(geocentric_m(lonlat))
        return distances_m <= same_place_m(self.footprint_m or 0)


@dataclass(frozen=True)
class Model:
    card: Card
    parts: dict[str, TargetModel]
    """By target, in the card's order."""
    applicability: Applicability | None = None
    """None for a model of a table, and where no plots have heights."""
    folder: Location | None = None
    """Where it was loaded from. Weights are large, and stay there until they are needed."""
    weights: bytes | None = None
    """For a process that cannot read the folder."""

    @property
    def targets(self) -> tuple[str, ...]:
        return self.card.targets

    @property
    def uncalibrated(self) -> list[str]:
        """The targets that have no uncertainty."""
        return [target for target, part in self.parts.items() if not (part.posterior or part.calibration)]

    @property
    def has_site_effects(self) -> bool:
        """Whether it knows the effects of its own sites. If not, a site only says which cells share an effect."""
        return any(
            p.posterior and len(p.posterior.draws.site_effects) and not p.calibration for p in self.parts.values()
        )

    def site_map(self, crs: str) -> SiteMap:
        sites = SiteMap.of(self.card.sites, crs)
        return sites if self.has_site_effects else replace(sites, near_plots={})

    def predict(self, footprints: Measurements, sites: NDArray[np.int64], seed: int) -> dict[str, Prediction]:
        """See `Draws.predict`. A network's footprints come from its card's `estimate`."""
        return {t: part.predict(footprints, number, sites, seed) for number, (t, part) in enumerate(self.parts.items())}

    def doubts(self, footprints: Measurements, cells: int) -> NDArray[np.uint16]:
        """The flags of cells most of whose footprints are unlike the plots, in structure or in density."""
        settings, flags = self.card.settings, np.zeros(cells, np.uint16)
        unlike = {}
        if self.applicability:
            unlike[Quality.EXTRAPOLATED] = self.applicability.excludes(footprints.variables)
        if settings.pulses_per_m2 and not settings.thin:
            unlike[Quality.DENSE] = footprints.pulses_per_m2 > _DENSER * settings.pulses_per_m2
        for flag, found in unlike.items():
            flags[found.reshape(cells, -1).mean(axis=1) >= 0.5] |= flag.value
        return flags

    def read_weights(self) -> bytes | None:
        if self.weights or not (self.card.network and self.folder):
            return self.weights
        data = (self.folder / _WEIGHTS).read_bytes() if (self.folder / _WEIGHTS).exists() else b""
        if hashlib.sha256(data).hexdigest() != self.card.network.weights_sha256:
            raise _damaged(self.folder)
        return data

    def load_network(self) -> Network:
        from mapper.models.network import weights

        assert self.card.network
        try:
            return weights.from_bytes(self.card.network.design, self.read_weights() or b"")
        except RuntimeError as error:
            raise _damaged(self.folder) from error

    def network_on(self, device: str, cores: int) -> Run:
        import torch

        from mapper.models.network.runner import Runner

        return partial(Runner(self.load_network(), torch.device(device)).run_on_cores, cores=cores)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {key: array for target, part in self.parts.items() for key, array in part.arrays(target).items()}
        return arrays | (to_arrays(self.applicability, _APPLICABILITY) if self.applicability else {})

    def _draws_hash(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self._arrays().values())).hexdigest()

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that can change a prediction."""
        return digest(self.card.model_dump(mode="json", exclude={"fit"}), self._draws_hash())

    def save(self, folder: Location, weights: bytes | None = None) -> None:
        card = self.card.model_dump(mode="json")
        if weights is not None:
            (folder / _WEIGHTS).write_bytes(weights)
            card["network"]["weights_sha256"] = hashlib.sha256(weights).hexdigest()
        with (folder / _DRAWS).create() as stream:
            np.savez(stream, **self._arrays())  # type: ignore[arg-type]
        stamp = {"format": MODEL_FORMAT, "format_version": MODEL_VERSION, "draws_sha256": self._draws_hash()}
        had_weights = (_read_card(folder) or {}).get("network")
        (folder / _CARD).write_json(stamp | card)
        if had_weights and weights is None:
            (folder / _WEIGHTS).remove()

    @classmethod
    def load(cls, folder: Location) -> Model:
        if folder.name == _CARD:
            folder = folder.parent
        stored = _read_card(folder)
        if stored is None and (folder / TRAINING_FOLDER).exists():
            raise InputError(f"The training of {folder} is unfinished. Run the same `mapper fit` command to resume it.")
        if stored is None:
            raise InputError(f"{folder} is not a model: it has no {_CARD} from mapper. Make one with `mapper fit`.")
        if stored.get("format_version") != MODEL_VERSION or stored.get("kind") not in KINDS:
            raise InputError(f"{folder} was made by a newer mapper. Upgrade to use it.")
        try:
            card = Card.model_validate(stored)
            with np.load(io.BytesIO((folder / _DRAWS).read_bytes()), allow_pickle=False) as arrays:
                parts = {target: TargetModel.load(arrays, target) for target in card.targets}
                has_area = f"{_APPLICABILITY}.limit" in arrays
                applicability = from_arrays(Applicability, arrays, _APPLICABILITY) if has_area else None
        except (ValidationError, OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise _damaged(folder) from error
        model = cls(card, parts, applicability, folder)
        if model._draws_hash() != stored.get("draws_sha256"):
            raise _damaged(folder)
        model.read_weights()
        return model


def _damaged(folder: Location | None) -> InputError:
    return InputError(f"The model in {folder} is damaged or incomplete. Copy it again, or fit it again.")


def _read_card(folder: Location) -> dict[str, Any] | None:
    try:
        stored = (folder / _CARD).read_json()
    except OSError, ValueError:
        return None
    return stored if isinstance(stored, dict) and stored.get("format") == MODEL_FORMAT else None


def claim_model_folder(folder: Location, other_files: Iterable[str], *, overwrite: bool) -> None:
    """Refuse, before any work, a folder in which saving would destroy something."""
    folder.require_writable()
    if _read_card(folder) is None:
        for name in (_CARD, _DRAWS, _WEIGHTS, *other_files):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not part of a model, so it stays. Choose another output.")
    elif not overwrite:
        raise InputError(f"{folder} already holds a model. Add --overwrite to replace it, or choose another output.")
