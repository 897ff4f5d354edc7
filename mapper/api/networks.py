"""What the commands that use a network check and say."""

import logging
from collections.abc import Sequence

from mapper.errors import InputError, listing
from mapper.lidar.datum import holds_heights
from mapper.lidar.tiles import Tile
from mapper.models.model import Model
from mapper.settings import Heights

_log = logging.getLogger(__name__)


def check_datum(model: Model, files: Sequence[Tile], heights: Heights) -> None:
    """Heights can be made from elevations, but the slopes that a network has learnt cannot be put back."""
    network = model.card.network
    if network is None or network.footprint.reads_heights:
        return
    if heights is Heights.NORMALIZED or holds_heights(files, model.card.settings):
        raise InputError(
            f"The network in {model.folder} learnt raw elevations, and this lidar holds heights above the ground. "
            "Give it the raw lidar, or fit a network with --heights normalized."
        )


def warn_of_uncalibrated(model: Model) -> None:
    if model.uncalibrated:
        _log.warning(
            f"The model is not calibrated, so the uncertainty of {listing(model.uncalibrated)} is NaN. "
            "Calibrate it on independent plots with `mapper validate --calibrate`."
        )
