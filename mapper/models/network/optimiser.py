"""Rectified AdaBelief (Zhuang et al. 2020; Liu et al. 2020) and the cosine schedule with warm restarts."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-16
_LARGEST_GRADIENT = 100.0


class AdaBelief:
    """Works on all parameters as one vector, of which it makes them views."""

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        self._parameters, self._weight_decay = list(parameters), weight_decay
        self._values = torch.nn.utils.parameters_to_vector(self._parameters).detach()
        torch.nn.utils.vector_to_parameters(self._values, self._parameters)
        self.state = {
            "mean": torch.zeros_like(self._values),
            "variance": torch.zeros_like(self._values),
            "steps": torch.zeros((), dtype=torch.int64),
        }

    def step(self, loss: Tensor, rate: float) -> None:
        gradient = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, self._parameters)])
        gradient.clamp_(-_LARGEST_GRADIENT, _LARGEST_GRADIENT)
        mean, variance, steps = self.state["mean"], self.state["variance"], int(self.state["steps"].add_(1))
        surprise = gradient.sub_(mean.lerp_(gradient, 1 - _BETA1))
        variance.mul_(_BETA2).addcmul_(surprise, surprise, value=1 - _BETA2).add_(_EPSILON)
        self._values.mul_(1 - rate * self._weight_decay)

        rate /= 1 - _BETA1**steps
        longest, faded = 2 / (1 - _BETA2) - 1, _BETA2**steps
        length = longest - 2 * steps * faded / (1 - faded)
        if length < 5:  # too few steps to trust the variance
            self._values.add_(mean, alpha=-rate)
        else:
            rectifier = (1 - faded) * (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
            self._values.addcdiv_(mean, variance.sqrt().add_(_EPSILON), value=-rate * math.sqrt(rectifier))


def cosine_share(epoch: float, first_period: float) -> float:
    """The share of the full rate at a fractional epoch. Each period is twice as long as the one before.

    >>> [round(cosine_share(epoch, 10), 2) for epoch in (0, 5, 10, 20, 30)]
    [1.0, 0.5, 1.0, 0.5, 1.0]
    """
    period = first_period * 2 ** math.floor(math.log2(epoch / first_period + 1))
    return (1 + math.cos(math.pi * (epoch + first_period - period) / period)) / 2
