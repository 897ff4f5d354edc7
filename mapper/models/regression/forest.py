"""A random forest, grown by scikit-learn and kept as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mapper.models.calibration import LEAST_ESTIMATE
from mapper.models.regression.predictors import Predictors

TREES = 300
# The usual choices for regression (Breiman 2001), with leaves large enough to keep the arrays small.
_PLOTS_PER_LEAF, _SHARE_TRIED = 3, 1 / 3
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Forest:
    """The nodes of all the trees. A leaf is its own child."""

    predictors: Predictors
    roots: NDArray[np.int32]
    children: NDArray[np.int32]
    """(nodes, 2): for predictors up to the threshold, and above it."""
    predictor: NDArray[np.int32]
    threshold: NDArray[np.float64]
    value: NDArray[np.float32]
    depth: int

    @classmethod
    def of(cls, predictors: Predictors, trees: Sequence[Any]) -> Forest:
        """From the `tree_` of each of scikit-learn's estimators."""
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])], dtype=np.int32)
        children = []
        for root, tree in zip(roots, trees, strict=True):
            pairs = np.column_stack([tree.children_left, tree.children_right])
            children.append(root + np.where(pairs < 0, np.arange(len(pairs))[:, None], pairs))
        return cls(
            predictors,
            roots,
            np.concatenate(children, dtype=np.int32),
            np.concatenate([tree.feature.clip(0) for tree in trees], dtype=np.int32),
            np.concatenate([tree.threshold for tree in trees]),
            np.concatenate([tree.value.ravel() for tree in trees], dtype=np.float32),
            max(tree.max_depth for tree in trees),
        )

    def estimates(self, variables: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """The mean of the trees, 0 where there is no canopy, and whether each footprint is extrapolated."""
        standard, far = self.predictors.apply(variables)
        means = np.empty(len(variables), np.float32)
        for first in range(0, len(means), _ROWS_AT_ONCE):
            x = standard[first : first + _ROWS_AT_ONCE].astype(np.float32)
            nodes = np.tile(self.roots, (len(x), 1))
            for _ in range(self.depth):
                above = np.take_along_axis(x, self.predictor[nodes], axis=1) > self.threshold[nodes]
                nodes = self.children.take(2 * nodes + above)
            means[first : first + len(x)] = self.value[nodes].mean(axis=1)
        return np.maximum(means, LEAST_ESTIMATE) * self.predictors.basis.of(variables), far


def grow_forest(
    predictors: Predictors,
    variables: NDArray[np.float32],
    values: NDArray[np.float64],
    folds: NDArray[np.int64],
    rng: np.random.Generator,
) -> tuple[Forest, NDArray[np.float32], NDArray[np.float64]]:
    """The forest, a held-out estimate of each plot, and each predictor's share of the fall in squared error.

    An equal share of the trees is grown without each fold. Out-of-bag estimates would have seen the plot's
    neighbours, and so would hide the error that a site shares.
    """
    from sklearn.ensemble import RandomForestRegressor  # mapping does without it

    x, count = predictors.apply(variables)[0], int(folds.max()) + 1
    held_out, trees, importance = np.empty(len(values), np.float32), [], np.zeros(x.shape[1])
    for fold in range(count):
        grove = RandomForestRegressor(
            TREES // count,
            min_samples_leaf=_PLOTS_PER_LEAF,
            max_features=_SHARE_TRIED,
            random_state=rng.integers(2**31),
        ).fit(x[folds != fold], values[folds != fold])
        held_out[folds == fold] = grove.predict(x[folds == fold])
        trees += [estimator.tree_ for estimator in grove.estimators_]
        importance += grove.feature_importances_ / count
    return Forest.of(predictors, trees), np.maximum(held_out, LEAST_ESTIMATE), importance
