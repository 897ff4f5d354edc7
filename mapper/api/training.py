"""Fit a network on scanned plots: train it, and calibrate it on its held-out predictions."""

import hashlib
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mapper.api.field_data import FieldData
from mapper.api.networks import check_datum
from mapper.api.options import Sources, as_list
from mapper.api.plot_source import PlotSource
from mapper.cells.measurements import Measurements
from mapper.engine.placing import median_area_m2, scatter_circles
from mapper.engine.plots import Scanner
from mapper.errors import InputError, listing
from mapper.lidar.archive import Archive, local_crs
from mapper.lidar.datum import holds_heights
from mapper.lidar.tiles import Tile
from mapper.models import calibration
from mapper.models.folds import Folds, Grouping
from mapper.models.model import TRAINING_FOLDER, Model
from mapper.models.network.card import Domain, NetworkCard
from mapper.models.network.designs import Design
from mapper.models.network.options import Training
from mapper.models.network.samples import Footprint, Sample, take_sample
from mapper.models.target import TargetFit, TargetModel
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
class Trained:
    card: NetworkCard
    weights: bytes
    fits: dict[str, TargetFit]
    density_per_m2: NDArray[np.float32]


@dataclass(frozen=True)
class NetworkFit:
    """The checked options of one fit."""

    kind: str
    options: Training
    init: Model | None
    simulated: bool
    unlabelled: Sequence[Tile]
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
        source: PlotSource,
        device: str,
        seed: int,
    ) -> NetworkFit:
        heights, workers, listener = source.heights, source.workers, source.listener
        options, start = Training.parse(kind, training), None if init is None else Model.load(Location.of(init))
        if start and start.card.kind != kind:
            raise InputError(f"{init} is a {start.card.kind}, and cannot start a {kind}. Change --model or --init.")
        sources = as_list(pretrain) or [_SIMULATED if kind == "mamba-small" and not start else _NONE]
        if _NONE in sources and len(sources) > 1:
            raise InputError("--pretrain none cannot go with other sources. Leave it, or them, out.")
        lidar = [name for name in sources if name not in (_SIMULATED, _NONE)]
        sources_found = source.delivered.catalog(lidar, listener) if lidar else []
        files = [tile for tile in Archive(sources_found, local_crs, settings, heights).tiles() if not tile.fault]
        if faults := [found.header.fault for found in sources_found if found.header.fault]:
            raise InputError(faults[0])
        return cls(
            kind, options, start, _SIMULATED in sources, files, settings, heights, device, seed, workers, listener
        )

    def survey(self, data: FieldData, footprint: Footprint) -> Measurements:
        """With no network yet, the estimates only tell bare plots from wooded ones."""
        card = NetworkCard(design=self._design(), footprint=footprint, domain=None)
        return card.estimate((scan.cutout for scan in data.scans if scan.cutout), _placeholders)

    def run(self, data: FieldData, footprint: Footprint, grouping: Grouping, folds: Folds, folder: Location) -> Trained:
        measured = self.survey(data, footprint)
        wooded, trained_on = measured.estimates[:, 0] > 0, ~(folds.set_aside | folds.tuning)
        values = self._usable_values(data, wooded, folds)
        cutouts = (scan.cutout for scan in data.scans if scan.cutout)
        samples = list(filter(None, (take_sample(cut.xyz_mm, cut.coverage, footprint) for cut in cutouts)))
        own = [samples[i] for i in np.flatnonzero(trained_on)]
        # A denser survey is thinned to the densest plot.
        most = min(self.options.design(self.kind).most_points, math.ceil(max(s.points_if_whole for s in own)))
        design, domain = replace(self._design(), most_points=most), Domain.of(own, values[trained_on])
        card = NetworkCard(design=design, footprint=footprint, domain=domain)

        weights, epoch, outputs = self._train(card, list(data.values), samples, values, grouping.units, folds, folder)
        estimates = np.maximum(outputs, calibration.LEAST_ESTIMATE) * wooded[:, None]
        if self.init and not np.isnan(estimates).all():
            seen = self.init.card.has_seen(data.lonlat)
            data.warn(seen, f"were learnt by {self.init.folder} already, and so neither score nor calibrate")
            estimates[seen] = np.nan
        fits = {}
        for (target, observed), column in zip(data.values.items(), estimates.T, strict=True):
            model, held_out = self._calibrated(measured, column, observed, grouping.sites, folds)
            fits[target] = TargetFit(
                model, {"plots": int(np.isfinite(observed[trained_on]).sum()), "epoch": epoch}, held_out
            )
        return Trained(card, weights, fits, measured.density_per_m2)

    def _design(self) -> Design:
        design = self.options.design(self.kind)
        if not (self.init and self.init.card.network):
            return design
        earlier = self.init.card.network.design
        for name in ("mamba_gates", "fusion"):
            if getattr(self.options, name) not in (None, getattr(earlier, name)):
                raise InputError(f"--init keeps the layers of {self.init.folder}. Leave out the option {name}.")
        return earlier

    def footprint(self, data: FieldData) -> Footprint:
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

    def _usable_values(self, data: FieldData, wooded: NDArray[np.bool_], folds: Folds) -> NDArray[np.float64]:
        """(plots, targets). A value that the lidar shows no tree for is left out, as it is of the HBM."""
        values = np.column_stack(list(data.values.values()))
        values[~wooded[:, None] & (values > 0)] = np.nan
        for target, known in zip(data.values, ~np.isnan(values).T, strict=True):
            usable = known & wooded & ~(folds.set_aside | folds.tuning)
            left = min([usable.sum(), *((usable & (folds.of_plot != fold)).sum() for fold in folds.rotated)])
            if left < calibration.FEWEST_PLOTS:
                raise InputError(
                    f"Only {left} plots{' outside one fold' if folds.rotated else ''} have both trees in the lidar and "
                    f"a value of {target}; a network needs at least {calibration.FEWEST_PLOTS}. Add plots."
                )
        return values

    def _unlabelled_samples(self, footprint: Footprint) -> list[Sample]:
        if not self.unlabelled:
            return []
        count = min(_UNLABELLED_SAMPLES, self.options.pretrain_samples)
        placed = scatter_circles(self.unlabelled, footprint.radius_m, count, np.random.default_rng(self.seed))
        as_heights = footprint.reads_heights and not holds_heights(self.unlabelled, self.settings)
        scanner = Scanner(self.settings, self.heights, as_heights)
        with scanner.cut(placed, self.workers, self.listener) as cuts:
            scans = cuts.measure(scanner, range(len(placed)))
        cutouts = (scan.cutout for _, scan in sorted(scans.items()) if scan.cutout)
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
        folds: Folds,
        folder: Location,
    ) -> tuple[bytes, int, NDArray[np.float32]]:
        """The weights, their epoch, and each plot's outputs from the fold that held it out."""
        from mapper.models.network import weights
        from mapper.models.network.checkpoints import CHECKPOINT_FORMAT
        from mapper.models.network.fitting import Fitter, Start, predict
        from mapper.models.network.trainer import Examples

        content = hashlib.sha256()
        for array in (*(sample.points for sample in samples), values, groups, folds.of_plot, folds.tuning):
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
        for fold in folds.rotated:
            outputs[folds.of_plot == fold] = fitter.predict_fold(start, plots, groups, folds.of_plot == fold, fold + 1)
        held = folds.set_aside | folds.tuning
        network, epoch = fitter.fit(start, plots[~held], groups[~held])
        if held.any():
            outputs[held] = predict(network, plots[held]).cpu().numpy()
        return weights.to_bytes(network), epoch, outputs

    def _calibrated(
        self,
        measured: Measurements,
        estimates: NDArray[np.float32],
        observed: NDArray[np.float64],
        sites: NDArray[np.int64],
        folds: Folds,
    ) -> tuple[TargetModel, NDArray[np.float64]]:
        """Test plots neither calibrate the model nor each other."""
        held_out = calibration.cross_calibrated(measured, estimates, observed, sites, folds.of_plot, self.seed)
        own = estimates[~folds.set_aside], observed[~folds.set_aside]
        if not calibration.can_calibrate(*own):
            return TargetModel(), held_out
        rng = np.random.default_rng(self.seed)
        return TargetModel(calibration=calibration.calibrate(*own, sites[~folds.set_aside], rng)), held_out


def _placeholders(footprints: Iterable[object]) -> NDArray[np.float32]:
    return np.ones((sum(1 for _ in footprints), 1), np.float32)
