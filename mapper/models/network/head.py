"""Give a network that has learnt already a new head, by ridge regression on what the head reads."""

from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from mapper.models.network.architecture import Network
from mapper.models.network.trainer import Examples, embed

# Relative to the mean squared distance of an embedding from their centre. It is fixed because one chosen by
# leave-one-out error varied widely between folds, and did worse at held-out sites.
_PENALTY = 0.05
# An earlier head's output gets this many times that distance, which leaves its slope all but free.
_EARLIER_WEIGHT = 3.0


def standardise(network: Network, values: NDArray[np.float64]) -> None:
    """Set the centre and scale of each column of `values`. A head that must change its size is left unset."""
    device = network.target_scale.device
    if network.head.out_features != values.shape[1]:
        network.head = torch.nn.utils.skip_init(
            torch.nn.Linear, network.head.in_features, values.shape[1], device=device
        )
    known = np.ma.masked_invalid(values)
    deviations = known.std(axis=0).filled(0)
    network.target_centre = torch.tensor(known.mean(axis=0).filled(0), dtype=torch.float32, device=device)
    network.target_scale = torch.tensor(np.where(deviations > 0, deviations, 1), dtype=torch.float32, device=device)


@torch.no_grad()
def refit_head(network: Network, examples: Examples, earlier: list[int | None]) -> None:
    """`earlier` gives for each target the output of the present head that already estimates it, if one does."""
    # Each example also counts cleared, as 0. Plots of old forest alone would leave young stands free to take any value.
    samples = chain(examples.samples, (sample.cleared() for sample in examples.samples))
    embeddings = embed(network, samples, examples.footprint).double().cpu().numpy()
    directions = network.head.weight.double().cpu().numpy()
    standardise(network, examples.values)
    both = np.vstack([examples.values, 0 * examples.values])
    standard = (both - network.target_centre.cpu().numpy()) / network.target_scale.cpu().numpy()
    for target, (values, output) in enumerate(zip(standard.T, earlier, strict=True)):
        known = ~np.isnan(values)
        direction = np.zeros(embeddings.shape[1]) if output is None else directions[output]
        weights, bias = _ridge(embeddings[known], values[known], direction) if known.any() else (direction, 0.0)
        network.head.weight[target], network.head.bias[target] = torch.from_numpy(weights), bias


def _ridge(
    x: NDArray[np.float64], y: NDArray[np.float64], direction: NDArray[np.float64]
) -> tuple[NDArray[np.float64], float]:
    """Shrinks toward a multiple of `direction`."""
    centred = x - x.mean(axis=0)
    spread = np.sqrt(np.square(centred).sum(axis=1).mean()) or 1.0
    direction = direction * _EARLIER_WEIGHT * spread / ((centred @ direction).std() or 1.0)
    columns = np.column_stack([centred, centred @ direction])
    products = columns.T @ columns + _PENALTY * spread**2 * np.eye(columns.shape[1])
    solution = np.linalg.solve(products, columns.T @ (y - y.mean()))
    weights = solution[:-1] + solution[-1] * direction
    return weights, float(y.mean() - x.mean(axis=0) @ weights)
