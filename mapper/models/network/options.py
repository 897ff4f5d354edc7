"""How a network is trained. docs/networks.md explains each option."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic import BaseModel, ConfigDict, Field

from mapper.errors import InputError
from mapper.models.network.designs import DESIGNS, Design
from mapper.settings import parse_options

_SMALL = {"epochs": 10, "batch_size": 16, "pretrain_samples": 16_000, "pretrain_rate": 0.03}


class Training(BaseModel):
    """The defaults of the schedule are those of Oehmcke et al. (2024)."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: int = Field(default=310, ge=0, le=100_000)
    batch_size: int = Field(default=32, ge=2, le=4096)
    learning_rate: float = Field(default=0.005, gt=0)
    first_period: int = Field(default=10, ge=1)
    weight_decay: float = Field(default=0.01, ge=0, le=1)
    validation_share: float = Field(default=0.15, ge=0, le=0.5)
    pretrain_samples: int = Field(default=200_000, ge=1, le=10**9)
    pretrain_rate: float = Field(default=0.005, gt=0)
    mamba_gates: bool | None = None
    fusion: bool | None = None
    hexagon: bool | None = None

    @classmethod
    def parse(cls, kind: str, values: Mapping[str, object] | None) -> "Training":
        return parse_options(cls, "training option", (_SMALL if kind == "mamba-small" else {}) | dict(values or {}))

    def design(self, kind: str) -> Design:
        design = DESIGNS[kind]
        for name in ("mamba_gates", "fusion"):
            if (wanted := getattr(self, name)) is not None:
                if not getattr(design, name):
                    raise InputError(f"{kind} has no {name} to switch. Leave it out, or use --model mamba.")
                design = replace(design, **{name: wanted})
        return design
