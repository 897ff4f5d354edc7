"""`mapper import-checkpoint`."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mapper.api.evaluation import FILES, clear_results
from mapper.api.field_data import UNNAMED_SITE, target_columns
from mapper.api.options import as_list
from mapper.errors import InputError
from mapper.models.model import Card, Model, claim_model_folder
from mapper.models.network.card import NetworkCard
from mapper.models.network.devices import require_torch
from mapper.models.network.samples import Footprint
from mapper.models.sites import Sites
from mapper.models.target import TargetModel
from mapper.progress import Listener, Stage
from mapper.settings import Heights, Settings
from mapper.storage import Location, PathLike
from mapper.toml import read_toml

# A checkpoint with an optimiser's state and several sets of weights of the largest network is under a third of this.
LARGEST_CHECKPOINT_GB = 10
_EXAMPLE = '"backbone." = "blocks."'


@dataclass(frozen=True)
class ImportSummary:
    output: str
    kind: str
    entry: str | None
    """Which of the checkpoint's sets of weights was taken, if it names them."""
    parameters: int
    targets: tuple[str, ...]


def import_checkpoint(
    checkpoint: PathLike,
    *,
    output: PathLike,
    target: str | Iterable[str] = ("agb_mg_ha", "volume_m3_ha"),
    entry: str | None = None,
    key_map: PathLike | None = None,
    heights: str = "raw",
    overwrite: bool = False,
    progress: Listener | None = None,
) -> ImportSummary:
    """Make a model of weights that were trained elsewhere. It has no uncertainty until `validate` calibrates it."""
    require_torch()
    file, folder, targets = Location.of(checkpoint), Location.of(output), tuple(target_columns(as_list(target)))
    footprint = Footprint(reads_heights=Heights.parse(heights) is Heights.NORMALIZED)
    renames = {} if key_map is None else dict(_renames(read_toml(Path(key_map), _EXAMPLE), key_map))
    if not file.exists() or file.is_folder():
        raise InputError(f"{file} is not a file. Check the path.")
    if file.fs.size(file.path) > LARGEST_CHECKPOINT_GB * 10**9:
        raise InputError(f"{file} is over {LARGEST_CHECKPOINT_GB} GB. Save the network's state_dict() alone.")
    claim_model_folder(folder, FILES, overwrite=overwrite)
    stage = Stage(progress, "Converting", 1, "checkpoints")
    from mapper.models.network import foreign, weights

    state, entry = foreign.read_state(file.read_bytes(), str(file), entry)
    kind, network = foreign.convert(state, renames, str(file))
    if len(network.target_scale) != len(targets):
        raise InputError(f"{file} has {len(network.target_scale)} outputs. Name each, in order, with --target.")
    card = Card(
        kind=kind,
        targets=targets,
        # Its own preprocessing deals with noise and density.
        settings=Settings(remove_isolated=False, thin=False),
        footprint_m=round(footprint.radius_m * math.sqrt(math.pi)),
        density_per_m2=None,
        fit={},
        sites=Sites(names=(UNNAMED_SITE,), plot_sites=(), plot_lonlat=()),
        network=NetworkCard(design=network.design, footprint=footprint, domain=None),
    )
    clear_results(folder)
    Model(card, dict.fromkeys(targets, TargetModel())).save(folder, weights.to_bytes(network))
    stage.advance()
    return ImportSummary(str(folder), kind, entry, sum(p.numel() for p in network.parameters()), targets)


def _renames(table: Mapping[str, object], file: PathLike, before: str = "") -> Iterator[tuple[str, str]]:
    """TOML makes nested tables of a key with dots that was typed without quotes."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _renames(value, file, f"{before}{key}.")
        elif isinstance(value, str):
            yield before + key, value
        else:
            raise InputError(f"{file}: the value of {before}{key} must be text, as in {_EXAMPLE}.")
