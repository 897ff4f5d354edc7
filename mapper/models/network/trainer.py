"""The training loop: smooth L1 on standardised targets, keeping the best epoch. It can resume at any step."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mapper.errors import ConvergenceError
from mapper.models.network.architecture import Network
from mapper.models.network.augmentation import augmented
from mapper.models.network.batch import Batch
from mapper.models.network.checkpoints import Checkpoint, prefixed, under
from mapper.models.network.kernels.plain import PlainKernels
from mapper.models.network.memory import within_memory
from mapper.models.network.optimiser import AdaBelief, cosine_share
from mapper.models.network.samples import Footprint, Sample
from mapper.models.network.voxels import grouped, voxelise
from mapper.models.network.weights import State
from mapper.progress import Stage

SAVE_EVERY_S = 20.0
# Saving a large network takes at most this share of the time.
_SAVING_SHARE = 0.03
_KERNELS = PlainKernels()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Examples:
    """Each sample has a point inside its footprint."""

    samples: Sequence[Sample]
    values: NDArray[np.float64]
    """(samples, targets), with NaN where one is unknown."""
    footprint: Footprint

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, chosen: NDArray[np.bool_]) -> "Examples":
        return Examples([self.samples[i] for i in np.flatnonzero(chosen).tolist()], self.values[chosen], self.footprint)


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int
    rate: float
    first_period: int
    """In steps."""
    weight_decay: float
    seed: tuple[int, ...]


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)


def train(
    network: Network,
    examples: Examples,
    validation: Examples | None,
    schedule: Schedule,
    checkpoint: Checkpoint,
    stage: Stage,
) -> int:
    """Returns the number of epochs behind the weights that it leaves in the network."""
    optimiser = AdaBelief(network.parameters(), schedule.weight_decay)
    best = _Best(network, validation)
    first_step = _restore(checkpoint, network, optimiser, best, schedule)
    if first_step:
        stage.advance(first_step)
    else:
        best.consider(0)
    per_epoch = steps_per_epoch(len(examples), schedule.batch_size)
    save_at = time.monotonic()
    median = sorted(examples.samples, key=lambda sample: len(sample.points))[len(examples) // 2]
    typical = augmented(median, examples.footprint, network.design, np.random.default_rng(0))
    with _training_state(), within_memory(network, typical, -(-len(examples) // per_epoch)):
        for step in range(first_step, schedule.steps):
            epoch, number = divmod(step, per_epoch)
            order = np.random.default_rng([*schedule.seed, 0, epoch]).permutation(len(examples))
            rng = np.random.default_rng([*schedule.seed, 1, step])
            torch.manual_seed(rng.integers(2**62))
            network.train()
            is_due = step > first_step and time.monotonic() >= save_at
            # The batch moves the norms' statistics, and a resumed run will see it again.
            statistics = {name: buffer.clone() for name, buffer in network.named_buffers()} if is_due else {}
            loss = _batch_loss(network, examples, np.array_split(order, per_epoch)[number], rng)
            _require_finite([loss], checkpoint, step)
            if is_due:  # only weights that have given a finite loss are worth going back to
                started = time.monotonic()
                parts = prefixed("network", network.state_dict() | statistics) | prefixed("optimiser", optimiser.state)
                _require_finite([*parts.values()], checkpoint, step)
                progress = {"step": torch.tensor(step), "rate": torch.tensor(schedule.rate, dtype=torch.float64)}
                checkpoint.save(progress | parts | prefixed("best", best.state))
                save_at = started + max(SAVE_EVERY_S, (time.monotonic() - started) / _SAVING_SHARE)
            optimiser.step(loss, schedule.rate * cosine_share(step, schedule.first_period))
            if number == per_epoch - 1:
                best.consider(epoch + 1)
            stage.advance()
    _require_finite([*network.state_dict().values()], checkpoint, schedule.steps)
    if not best.state:
        return schedule.steps // per_epoch
    network.load_state_dict(under("network", best.state))
    return int(best.state["epoch"])


@torch.no_grad()
def embed(network: Network, samples: Iterable[Sample], footprint: Footprint) -> Tensor:
    """What the head reads, with no augmentation."""
    network.eval()
    voxels = (voxelise(s.points, s.coverage, footprint, network.design) for s in samples)
    groups = grouped(filter(None, voxels), _KERNELS.batch_voxels)
    return torch.cat([network.embed(_KERNELS, Batch(group, network.target_scale.device)) for group in groups])


def _loss(network: Network, outputs: Tensor, values: NDArray[np.float64]) -> Tensor:
    targets = (outputs.new_tensor(values) - network.target_centre) / network.target_scale
    known = ~targets.isnan()
    losses = functional.smooth_l1_loss(outputs, targets.nan_to_num(), reduction="none") * known
    return 0.5 * losses.sum() / known.sum().clamp(min=1)


def _batch_loss(network: Network, examples: Examples, rows: NDArray[np.int64], rng: np.random.Generator) -> Tensor:
    voxels = [augmented(examples.samples[row], examples.footprint, network.design, rng) for row in rows]
    return _loss(network, network(_KERNELS, Batch(voxels, network.target_scale.device)), examples.values[rows])


class _Best:
    """The weights with the lowest loss on the validation plots so far."""

    def __init__(self, network: Network, validation: Examples | None) -> None:
        self._network, self._validation = network, validation
        self.state: State = {}

    @torch.no_grad()
    def consider(self, epoch: int) -> None:
        if plots := self._validation:
            network = self._network
            loss = _loss(network, network.head(embed(network, plots.samples, plots.footprint)), plots.values)
            if float(loss) < float(self.state.get("loss", math.inf)):
                weights = {name: tensor.clone() for name, tensor in network.state_dict().items()}
                self.state = {"loss": loss, "epoch": torch.tensor(epoch)} | prefixed("network", weights)


def _restore(checkpoint: Checkpoint, network: Network, optimiser: AdaBelief, best: _Best, schedule: Schedule) -> int:
    """Returns the number of steps that are done."""
    if not (saved := checkpoint.load()):
        return 0
    if float(saved["rate"]) != schedule.rate:
        _log.warning(
            f"Training goes on at the rate {schedule.rate:g} from a checkpoint made at {float(saved['rate']):g}. "
            f"To start afresh, delete {checkpoint.file.parent}."
        )
    network.load_state_dict(under("network", saved))
    for name, tensor in under("optimiser", saved).items():
        optimiser.state[name].copy_(tensor)
    best.state = under("best", saved)
    return int(saved["step"])


def _require_finite(tensors: list[Tensor], checkpoint: Checkpoint, step: int) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        option = "pretrain_rate" if checkpoint.file.name.startswith("pretraining") else "learning_rate"
        raise ConvergenceError(
            f"The loss is no longer finite at step {step + 1}. Run the same command with a lower --training {option}. "
            f"It goes on from the last good checkpoint in {checkpoint.file.parent}, if it got as far as one."
        )


@contextmanager
def _training_state() -> Iterator[None]:
    """Leaves the caller's random numbers alone. The scan's decays underflow, and subnormal numbers are slow."""
    torch.set_flush_denormal(True)
    try:
        with torch.random.fork_rng():
            yield
    finally:
        torch.set_flush_denormal(False)
