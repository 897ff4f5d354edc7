"""How ground classification and roof detection do on real data. The tests and the benchmarks share it."""

import laspy
import numpy as np
from clouds import mapped

from mapper.api.lidar_options import LidarOptions
from mapper.api.plot_source import PlotSource
from mapper.cells.measurements import Tally
from mapper.cells.variables import COLUMN
from mapper.field.table import Reading
from mapper.settings import Settings

GROUND_TILES = ("bc_strip", "chablais", "norway", "montmorency")


def ground_differences(folder, work):
    """How far H95 moves, in each cell that has one either way, when all classes are erased.

    Erasing also brings back the noise class, which in Norway holds treetops. So the reference keeps it too.
    """
    paths = [path for path in sorted(folder.glob("*.laz")) if "copc" not in path.name]
    (work / "erased").mkdir(parents=True, exist_ok=True)
    for path in paths:
        las = laspy.read(path)
        las.classification = np.ones(len(las), np.uint8)
        las.write(work / "erased" / f"{path.stem}.las")
    own, found = (
        mapped(lidar, work / name, settings={"noise_classes": ()}, overwrite=True).metrics.sel(metric="H95").values
        for name, lidar in (("own", paths), ("found", work / "erased"))
    )
    return np.nan_to_num(np.abs(found - own), nan=np.inf)[~(np.isnan(own) & np.isnan(found))]


def measured_plots(folder, **delivery):
    source = PlotSource(folder / "plots.csv", Reading(), None, LidarOptions.of(None, "raw", delivery), 1, None)
    return source.scan(source.read({}), Settings(), variables=True)[0].measured


def roof_share(measured):
    """Of the canopy points."""
    roofs = measured.counts[:, Tally.BUILDING].sum()
    return roofs / (roofs + measured.counts[:, Tally.USED] @ (1 - measured.variables[:, COLUMN["GF"]]))
