"""A fitted model and its folder: `model.json`, and beside it the draws and any weights as plain arrays."""

import hashlib
import io
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from mapper.cells.cutouts import Cutout
from mapper.cells.measurements import Measurements
from mapper.errors import InputError
from mapper.models.calibration import Calibration
from mapper.models.network.card import NetworkCard
from mapper.models.network.designs import DESIGNS
from mapper.models.prediction import Prediction
from mapper.models.regression.posterior import Posterior
from mapper.models.sites import SiteMap, Sites
from mapper.quality import Quality
from mapper.settings import Settings
from mapper.storage import Location, digest

if TYPE_CHECKING:
    import shapely

    from mapper.models.network.architecture import Network

KINDS = ("hbm", *DESIGNS)
MODEL_FORMAT = "mapper-model"
MODEL_VERSION = 1
# A target names layers and files.
TARGET_NAME = re.compile(r"^[a-z][a-z0-9_]{0,63}$")
TRAINING_FOLDER = ".training"
_CARD, _DRAWS, _WEIGHTS = "model.json", "draws.npz", "weights.safetensors"
# Five decimals of a degree are about a metre.
PLACE_DECIMALS = 5


class Card(BaseModel):
    """All of a model but its draws and weights."""

    model_config = ConfigDict(frozen=True)

    kind: str = "hbm"
    targets: tuple[Annotated[str, StringConstraints(pattern=TARGET_NAME.pattern)], ...]
    settings: Settings
    footprint_m: int = Field(ge=1)
    """The side of a square with the plots' median area."""
    density_per_m2: float | None
    """The plots' median; None for imported weights."""
    fit: dict[str, dict[str, Any]]
    """For each target: the number of plots, convergence, and validation scores."""
    sites: Sites
    network: NetworkCard | None = None
    calibrated: tuple[str, ...] = ()
    """The targets whose predictions come from a `Calibration`."""
    earlier_lonlat: tuple[tuple[float, float], ...] = ()
    """Other plots that it has learnt from: those of its calibration, and of the model that it started from."""

    @property
    def seen_lonlat(self) -> tuple[tuple[float, float], ...]:
        return self.sites.plot_lonlat + self.earlier_lonlat

    def has_seen(self, lonlat: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Whether each of (n, 2) places is that of a plot that the model has learnt from."""
        seen = set(map(tuple, np.round(self.seen_lonlat, PLACE_DECIMALS).tolist()))
        return np.array([tuple(place) in seen for place in lonlat.round(7).round(PLACE_DECIMALS).tolist()])


@dataclass(frozen=True)
class Model:
    card: Card
    posteriors: dict[str, Posterior] = field(default_factory=dict)
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    folder: Location | None = None
    """Where it was loaded from. Weights are large, so each worker reads them there."""

    @property
    def targets(self) -> tuple[str, ...]:
        return self.card.targets

    @property
    def uncalibrated(self) -> list[str]:
        """The targets that have no uncertainty."""
        return [target for target in self.targets if target not in self.posteriors | self.calibrations]

    @property
    def has_site_effects(self) -> bool:
        """Whether it knows the effects of its own sites. If not, a site only says which cells share an effect."""
        return bool(self.posteriors.keys() - self.calibrations.keys())

    def site_map(self, crs: str, given: "dict[str, shapely.Geometry | None]", where: str = "") -> SiteMap:
        sites = SiteMap.of(self.card.sites, crs, given, where)
        return sites if self.has_site_effects else replace(sites, near_plots={})

    def predict(self, footprints: Measurements, sites: NDArray[np.int64], seed: int) -> dict[str, Prediction]:
        """See `Draws.predict`. A network's footprints come from `network_on`."""
        predictions = {}
        for number, target in enumerate(self.targets):
            if target in self.calibrations:
                estimates, far = self.estimates(footprints, target)
                prediction = self.calibrations[target].predict(footprints, estimates, far, sites, (seed, number))
            elif target in self.posteriors:
                prediction = self.posteriors[target].predict(footprints, sites, (seed, number))
            else:
                weights = footprints.weights(len(sites))
                estimates = np.nan_to_num(footprints.estimates[:, number]).reshape(weights.shape)
                prediction = Prediction.without_uncertainty((weights * estimates).sum(axis=1))
            predictions[target] = prediction
        return predictions

    def estimates(self, footprints: Measurements, target: str) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """What a calibration corrects: each footprint's value at no particular site, and whether it is extrapolated."""
        if self.card.network:
            return footprints.estimates[:, self.targets.index(target)], footprints.flagged(Quality.EXTRAPOLATED)
        prediction = self.posteriors[target].predict(footprints, np.full(len(footprints.quality), -1), (0,))
        return prediction.mean, prediction.extrapolated

    def read_weights(self) -> bytes | None:
        if not (self.card.network and self.folder):
            return None
        data = (self.folder / _WEIGHTS).read_bytes() if (self.folder / _WEIGHTS).exists() else b""
        if hashlib.sha256(data).hexdigest() != self.card.network.weights_sha256:
            raise _damaged(self.folder)
        return data

    def load_network(self) -> "Network":
        from mapper.models.network import weights

        assert self.card.network
        try:
            return weights.from_bytes(self.card.network.design, self.read_weights() or b"")
        except RuntimeError as error:
            raise _damaged(self.folder) from error

    def network_on(self, device: str, cores: int) -> Callable[[Iterable[Cutout]], Measurements]:
        """Load the network, as a function from cutouts to footprints that hold its estimates."""
        from mapper.models.network.runner import Runner, process_device

        assert self.card.network
        runner = Runner(self.load_network(), process_device(device))
        return partial(self.card.network.estimate, run=partial(runner.run_on_cores, cores=cores))

    def _arrays(self) -> dict[str, NDArray[Any]]:
        parts = {t: p.arrays() for t, p in self.posteriors.items()}
        parts |= {f"calibration:{t}": self.calibrations[t].arrays() for t in self.card.calibrated}
        return {f"{part}.{name}": array for part, arrays in parts.items() for name, array in arrays.items()}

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
    def load(cls, folder: Location) -> "Model":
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

                def part(name: str) -> dict[str, NDArray[Any]]:
                    return {k.removeprefix(f"{name}."): arrays[k] for k in arrays if k.startswith(f"{name}.")}

                posteriors = {} if card.network else {t: Posterior.from_arrays(part(t)) for t in card.targets}
                calibrations = {t: Calibration.from_arrays(part(f"calibration:{t}")) for t in card.calibrated}
        except (ValidationError, OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise _damaged(folder) from error
        model = cls(card, posteriors, calibrations, folder)
        if model._draws_hash() != stored.get("draws_sha256"):
            raise _damaged(folder)
        model.read_weights()
        return model


def _damaged(folder: Location | None) -> InputError:
    return InputError(f"The model in {folder} is damaged or incomplete. Copy it again, or fit it again.")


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
        for name in (_CARD, _DRAWS, _WEIGHTS, *other_files):
            if (folder / name).exists():
                raise InputError(f"{folder / name} is not part of a model, so it stays. Choose another output.")
    elif not overwrite:
        raise InputError(f"{folder} already holds a model. Add --overwrite to replace it, or choose another output.")
