"""Fit a network on plots: pre-train once, then train for each fold and for the model itself."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mapper.models.network import weights
from mapper.models.network.architecture import Network, build
from mapper.models.network.checkpoints import Checkpoint, prefixed, under
from mapper.models.network.designs import Design
from mapper.models.network.head import refit_head, standardise
from mapper.models.network.options import Training
from mapper.models.network.pretraining import PRETRAINED_TARGETS, pretraining_examples
from mapper.models.network.samples import Sample
from mapper.models.network.trainer import Examples, Schedule, embed, steps_per_epoch, train
from mapper.progress import Listener, Stage
from mapper.storage import Location


@dataclass(frozen=True)
class Start:
    """Weights that have learnt already, and the names of their outputs."""

    network: Network
    targets: Sequence[str]


@dataclass(frozen=True)
class Fitter:
    design: Design
    targets: Sequence[str]
    options: Training
    device: str
    seed: int
    checkpoints: Location
    listener: Listener | None

    def pretrain(self, start: Start | None, plots: Examples, unlabelled: Sequence[Sample], *, simulated: bool) -> Start:
        """It reads nothing of the plots but their size and density, so every fold can share it."""
        checkpoint = self._checkpoint("pretraining")
        if saved := under("finished", checkpoint.load()):
            return Start(weights.from_state(self.design, saved), PRETRAINED_TARGETS)
        options = self.options
        rng = np.random.default_rng([self.seed, 0])
        examples = pretraining_examples(plots, unlabelled, options.pretrain_samples if simulated else 0, rng)
        network = self._network(start, examples)
        if start:
            refit_head(network, examples, _positions(PRETRAINED_TARGETS, start))
        steps = steps_per_epoch(options.pretrain_samples, options.batch_size)
        schedule = Schedule(steps, options.batch_size, options.pretrain_rate, steps, options.weight_decay, (self.seed,))
        train(network, examples, None, schedule, checkpoint, Stage(self.listener, "Pre-training", steps, "steps"))
        checkpoint.save(prefixed("finished", network.state_dict()))
        return Start(network, PRETRAINED_TARGETS)

    def predict_fold(
        self, start: Start | None, plots: Examples, groups: NDArray[np.int64], test: NDArray[np.bool_], fold: int
    ) -> NDArray[np.float32]:
        """The outputs on the test plots of a network that is trained, and chosen, on the others alone."""
        checkpoint = self._checkpoint(f"fold-{fold}")
        if (outputs := checkpoint.load().get("outputs")) is None:
            network, _ = self._fit(start, plots[~test], groups[~test], fold, checkpoint, f"Training fold {fold}")
            outputs = predict(network, plots[test])
            checkpoint.save({"outputs": outputs})
        return outputs.cpu().numpy()

    def fit(self, start: Start | None, plots: Examples, groups: NDArray[np.int64]) -> tuple[Network, int]:
        """Returns the best epoch too. Plots of one group stay on one side of the split that chooses it."""
        return self._fit(start, plots, groups, 0, self._checkpoint("model"), "Training")

    def _fit(
        self,
        start: Start | None,
        plots: Examples,
        groups: NDArray[np.int64],
        fold: int,
        checkpoint: Checkpoint,
        title: str,
    ) -> tuple[Network, int]:
        options = self.options
        held = validation_plots(
            groups, plots.values, options.validation_share, np.random.default_rng([self.seed, 1, fold])
        )
        training = plots[~held]
        network = self._network(start, training)
        if start:
            refit_head(network, training, _positions(self.targets, start))
        per_epoch = steps_per_epoch(len(training), options.batch_size)
        schedule = Schedule(
            steps=options.epochs * per_epoch,
            batch_size=options.batch_size,
            rate=options.learning_rate,
            first_period=options.first_period * per_epoch,
            weight_decay=options.weight_decay,
            seed=(self.seed, 2, fold),
        )
        stage = Stage(self.listener, title, schedule.steps, "steps")
        epoch = train(network, training, plots[held], schedule, checkpoint, stage)
        # Few users can spare the validation plots, and the best epoch may be one that shares the bias of their sites.
        refit_head(network, plots, list(range(len(self.targets))))
        return network, epoch

    def _network(self, start: Start | None, examples: Examples) -> Network:
        if start:
            return copy.deepcopy(start.network).to(self.device)
        with torch.random.fork_rng():
            torch.manual_seed(self.seed)
            network = build(self.design, examples.values.shape[1]).to(self.device)
        standardise(network, examples.values)
        return network

    def _checkpoint(self, name: str) -> Checkpoint:
        return Checkpoint(self.checkpoints / f"{name}.safetensors")


@torch.no_grad()
def predict(network: Network, plots: Examples) -> torch.Tensor:
    return network.head(embed(network, plots.samples, plots.footprint)) * network.target_scale + network.target_centre


def _positions(targets: Sequence[str], start: Start) -> list[int | None]:
    return [start.targets.index(target) if target in start.targets else None for target in targets]


def validation_plots(
    groups: NDArray[np.int64], values: NDArray[np.float64], share: float, rng: np.random.Generator
) -> NDArray[np.bool_]:
    """Whole groups at random, up to about that share, while every target keeps most of its plots for training."""
    held, known = np.zeros(len(groups), np.bool_), ~np.isnan(values)
    for group in rng.permutation(np.unique(groups)):
        more = held | (groups == group)
        if held.mean() < share and (known[more].sum(axis=0) <= known.sum(axis=0) / 2).all():
            held = more
    return held
