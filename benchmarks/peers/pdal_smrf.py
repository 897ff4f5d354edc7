"""Ground by SMRF, heights, and 14 percentiles at 20 m, tile by tile with no buffer: pdal_smrf.py FOLDER FILE...

That is less than mapper does, and heights come from the nearest ground point, PDAL's quickest way.
"""

import json
import subprocess
import sys
from pathlib import Path

PERCENTS = (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95)

folder = Path(sys.argv[1])
folder.mkdir(exist_ok=True)
for tile in map(Path, sys.argv[2:]):
    raster = {"filename": str(folder / f"{tile.stem}.tif"), "resolution": 20, "binmode": True}
    stages = [
        {"type": "readers.las", "filename": str(tile), "threads": 1},
        {"type": "filters.smrf", "threshold": 0.15, "scalar": 0.5},
        {"type": "filters.hag_nn"},
        {"type": "writers.gdal", "dimension": "HeightAboveGround", "output_type": ",".join(f"p{p}" for p in PERCENTS)}
        | raster,
    ]
    subprocess.run(["pdal", "pipeline", "--stdin", "--nostream"], input=json.dumps(stages), text=True, check=True)
