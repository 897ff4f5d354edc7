"""Tables for sums over rectangles."""

import numpy as np
from numpy.typing import NDArray

from mapper.kernel import kernel, widen


def summed_area(values: NDArray[np.bool_ | np.uint32]) -> NDArray[np.int32]:
    """Entry (row, column) sums the values before both.

    >>> summed_area(np.array([[1, 0], [1, 1]], bool)).tolist()
    [[0, 0, 0], [0, 1, 1], [0, 2, 3]]
    """
    summed = np.zeros((values.shape[0] + 1, values.shape[1] + 1), np.int32)
    _accumulate(np.require(values, requirements=["C", "W"]), summed)
    return summed


@kernel
def _accumulate(values: NDArray[np.bool_ | np.uint32], summed: NDArray[np.int32]) -> None:
    for row in range(len(values)):
        along = 0
        for column in range(values.shape[1]):
            along += widen(values[row, column])
            summed[row + 1, column + 1] = summed[row, column + 1] + along
