"""`mapper fit` for a network: cut the plots, train, calibrate on the held-out predictions, and save."""

import hashlib
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.api.networks import check_datum, warn_of_uncalibrated
from mapper.api.options import Sources, as_list
from mapper.api.plot_tables import HELD_OUT, FieldData
from mapper.cells.cutouts import Cutout
from mapper.cells.measurements import Measurements
from mapper.engine.placing import Placed, median_area_m2, scatter_circles
from mapper.engine.plots import check_plots, cut_plots
from mapper.errors import InputError, listing
from mapper.lidar.catalog import LidarFile, read_catalog
from mapper.lidar.datum import holds_heights
from mapper.models import calibration
from mapper.models.model import TRAINING_FOLDER, Card, Model, claim_model_folder
from mapper.models.network.card import LEAST_ESTIMATE, Domain, NetworkCard
from mapper.models.network.designs import Design
from mapper.models.network.options import Training
from mapper.models.network.samples import Footprint, Sample, take_sample
from mapper.models.validation import Folds, network_folds, score
from mapper.progress import Listener
from mapper.quality import FULL_COVERAGE
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike, digest

_SIMULATED, _NONE = "simulated", "none"
# Only to bound memory: no footprint with trees spans this much, even on a cliff.
_CEILING_M = 400.0
_FEWEST_POINTS = 20
_UNLABELLED_SAMPLES = 3000
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NetworkFit:
    """The checked options of one fit."""

    kind: str
    options: Training
    init: Model | None
    simulated: bool
    unlabelled: Sequence[LidarFile]
    settings: Settings
    heights: Heights
    device: str
    seed: int
    workers: int | None
    listener: Listener | None

    @classmethod
    def of(
        cls,
        kind: str,
        training: Mapping[str, object] | None,
        init: PathLike | None,
        pretrain: Sources | None,
        settings: Settings,
        heights: Heights,
        device: str,
        seed: int,
        workers: int | None,
        listener: Listener | None,
    ) -> "NetworkFit":
        options, start = Training.parse(kind, training), None if init is None else Model.load(Location.of(init))
        if start and start.card.kind != kind:
            raise InputError(f"{init} is a {start.card.kind}, and cannot start a {kind}. Change --model or --init.")
        sources = as_list(pretrain) or [_SIMULATED if kind == "mamba-small" and not start else _NONE]
        if _NONE in sources and len(sources) > 1:
            raise InputError("--pretrain none cannot go with other sources. Leave it, or them, out.")
        lidar = [source for source in sources if source not in (_SIMULATED, _NONE)]
        files = read_catalog(lidar, settings, heights) if lidar else []
        return cls(
            kind, options, start, _SIMULATED in sources, files, settings, heights, device, seed, workers, listener
        )

    def run(self, data: FieldData, cv: str | int, folder: Location, *, overwrite: bool) -> Card:
        folds, groups = network_folds(cv, data.site_numbers, data.places, self.seed)
        claim_model_folder(folder, [HELD_OUT], overwrite=overwrite)
        design, footprint = self._design(), self._footprint(data)
        cutouts = self._cut(data.placed, data.files, footprint, "Cutting plots")
        # With no network yet, the estimates only tell bare plots from wooded ones.
        measured = NetworkCard(design=design, footprint=footprint, domain=None).estimate(cutouts, _placeholders)
        check_plots(data.plots, measured, self.settings)
        wooded = measured.estimates[:, 0] > 0
        values = self._usable_values(data, wooded, folds)
        samples = list(filter(None, (take_sample(cut.xyz_mm, cut.coverage, footprint) for cut in cutouts)))
        del cutouts
        # A denser survey is thinned to the densest plot.
        most = min(self.options.design(self.kind).most_points, math.ceil(max(s.points_if_whole for s in samples)))
        network = NetworkCard(
            design=replace(design, most_points=most), footprint=footprint, domain=Domain.of(samples, values)
        )

        weights, epoch, outputs = self._train(network, list(data.values), samples, values, groups, folds, folder)
        estimates = np.maximum(outputs, LEAST_ESTIMATE) * wooded[:, None]
        if self.init and folds:
            seen = self.init.card.has_seen(data.lonlat)
            data.warn(seen, f"were learnt by {self.init.folder} already, and so neither score nor calibrate")
            estimates[seen] = np.nan
        model, held_out = self._calibrated(data, measured, estimates, folds, network, epoch)
        model.save(folder, weights)
        data.write_held_out(folder, held_out, folds)
        (folder / TRAINING_FOLDER).remove()
        warn_of_uncalibrated(model)
        return model.card

    def _design(self) -> Design:
        design = self.options.design(self.kind)
        if not (self.init and self.init.card.network):
            return design
        earlier = self.init.card.network.design
        for name in ("mamba_gates", "fusion"):
            if getattr(self.options, name) not in (None, getattr(earlier, name)):
                raise InputError(f"--init keeps the layers of {self.init.folder}. Leave out the option {name}.")
        return earlier

    def _footprint(self, data: FieldData) -> Footprint:
        radius_m = round(math.sqrt(median_area_m2(data.placed) / math.pi), 2)
        if self.init and self.init.card.network:
            check_datum(self.init, data.files, self.heights)
            earlier = self.init.card.network.footprint
            hexagon, reads_heights = earlier.hexagon, earlier.reads_heights
        else:
            hexagon, reads_heights = False, self.heights is Heights.NORMALIZED
            if not reads_heights and (reads_heights := holds_heights(data.files, self.settings)):
                _log.warning("The plots' lidar holds heights above the ground, so the network learns heights.")
        hexagon = hexagon if self.options.hexagon is None else self.options.hexagon
        return Footprint(radius_m, hexagon, _CEILING_M, _FEWEST_POINTS, reads_heights, self.settings.canopy_height_m)

    def _cut(
        self, placed: Sequence[Placed], files: Sequence[LidarFile], footprint: Footprint, title: str
    ) -> list[Cutout]:
        as_heights = footprint.reads_heights and not holds_heights(files, self.settings)
        workers, listener = self.workers, self.listener
        return cut_plots(
            placed, self.settings, self.heights, as_heights=as_heights, workers=workers, listener=listener, title=title
        )

    def _usable_values(self, data: FieldData, wooded: NDArray[np.bool_], folds: Folds | None) -> NDArray[np.float64]:
        """(plots, targets). A value that the lidar shows no tree for is left out, as it is of the HBM."""
        data.warn_of_unused(wooded)
        values = np.column_stack(list(data.values.values()))
        values[~wooded[:, None] & (values > 0)] = np.nan
        for target, usable in zip(data.values, (~np.isnan(values) & wooded[:, None]).T, strict=True):
            left = usable.sum() - (np.bincount(folds.of_plot, usable).max() if folds else 0)
            if left < calibration.FEWEST_PLOTS:
                raise InputError(
                    f"Only {left:.0f} plots{' outside one fold' if folds else ''} have both trees in the lidar and a "
                    f"value of {target}; a network needs at least {calibration.FEWEST_PLOTS}. Add plots."
                )
        return values

    def _unlabelled_samples(self, footprint: Footprint) -> list[Sample]:
        if not self.unlabelled:
            return []
        count = min(_UNLABELLED_SAMPLES, self.options.pretrain_samples)
        placed = scatter_circles(self.unlabelled, footprint.radius_m, count, np.random.default_rng(self.seed))
        cutouts = self._cut(placed, self.unlabelled, footprint, "Sampling tiles")
        whole = (cut for cut in cutouts if cut.coverage >= FULL_COVERAGE and not cut.lacks_heights)
        samples = list(filter(None, (take_sample(cut.xyz_mm, cut.coverage, footprint) for cut in whole)))
        if len(samples) < 2:
            names = listing(file.location for file in self.unlabelled)
            raise InputError(f"{names} hold no area as large as a plot to pre-train on. Give larger tiles.")
        return samples

    def _train(
        self,
        card: NetworkCard,
        targets: Sequence[str],
        samples: Sequence[Sample],
        values: NDArray[np.float64],
        groups: NDArray[np.int64],
        folds: Folds | None,
        folder: Location,
    ) -> tuple[bytes, int, NDArray[np.float32]]:
        """The weights, their epoch, and each plot's outputs from the fold that held it out."""
        from mapper.models.network import weights
        from mapper.models.network.checkpoints import CHECKPOINT_FORMAT
        from mapper.models.network.fitting import Fitter, Start
        from mapper.models.network.trainer import Examples

        content = hashlib.sha256()
        for array in (*(sample.points for sample in samples), values, groups, folds.of_plot if folds else groups[:0]):
            content.update(np.ascontiguousarray(array).data)
        # The rates are left out, so that a run whose loss ran away can go on at lower ones.
        options = self.options.model_dump(exclude={"learning_rate", "pretrain_rate"})
        sources = self.init and self.init.fingerprint, self.simulated, [file.fingerprint for file in self.unlabelled]
        key = digest(CHECKPOINT_FORMAT, content.hexdigest(), card.model_dump(), targets, options, sources, self.seed)
        checkpoints = folder / TRAINING_FOLDER / key
        fitter = Fitter(card.design, targets, self.options, self.device, self.seed, checkpoints, self.listener)

        plots = Examples(samples, values, card.footprint)
        start = Start(self.init.load_network(), self.init.targets) if self.init else None
        if self.simulated or self.unlabelled:
            start = fitter.pretrain(start, plots, self._unlabelled_samples(card.footprint), simulated=self.simulated)
        outputs = np.full(values.shape, np.nan, np.float32)
        for fold in np.unique(folds.of_plot).tolist() if folds else ():
            assert folds
            outputs[folds.of_plot == fold] = fitter.predict_fold(start, plots, groups, folds.of_plot == fold, fold + 1)
        network, epoch = fitter.fit(start, plots, groups)
        return weights.to_bytes(network), epoch, outputs

    def _calibrated(
        self,
        data: FieldData,
        measured: Measurements,
        estimates: NDArray[np.float32],
        folds: Folds | None,
        network: NetworkCard,
        epoch: int,
    ) -> tuple[Model, dict[str, NDArray[np.float64]]]:
        sites, rng = data.site_numbers, np.random.default_rng(self.seed)
        calibrations, held_out, fit = {}, {}, {}
        for (target, observed), column in zip(data.values.items(), estimates.T, strict=True):
            scores = None
            if folds and not np.isnan(column + observed).all():
                held_out[target] = calibration.cross_calibrated(
                    measured, column, observed, sites, folds.of_plot, self.seed
                )
                scores = asdict(score(folds.design, observed, held_out[target]))
            if calibration.can_calibrate(column, observed):
                calibrations[target] = calibration.calibrate(column, observed, sites, rng)
            fit[target] = {"plots": int(np.isfinite(observed).sum()), "epoch": epoch, "validation": scores}
        earlier = self.init.card.seen_lonlat if self.init else ()
        changes = {"network": network, "calibrated": tuple(calibrations), "earlier_lonlat": earlier}
        card = data.card(self.kind, self.settings, measured, fit).model_copy(update=changes)
        return Model(card, calibrations=calibrations), held_out


def _placeholders(footprints: Iterable[object]) -> NDArray[np.float32]:
    return np.ones((sum(1 for _ in footprints), 1), np.float32)
