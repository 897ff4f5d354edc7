"""Heights over the ground triangulation, then 26 variables, on one thread: lasr.py [OPTION] OUT.tif FILE...

lasR cannot slice a cell by its own highest point, so shares above ten fixed heights take the place of D0 to D9.
"""

import argparse
import sys

import pylasr

parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("tiles", nargs="+")
parser.add_argument("--cell", type=float, default=20)
parser.add_argument("--heights", default="raw")
parser.add_argument("--index", action="store_true", help="only build the spatial indexes, which lidR uses too")
options = parser.parse_args()
output, cell_m = options.output, options.cell
percentiles = [f"z_p{percent}" for percent in (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95)]
shares = [f"z_above{height_m}" for height_m in (2, *range(3, 31, 3))]

mesh = pylasr.triangulate(filter=["Classification == 2"])
pipeline = pylasr.reader_coverage()
stages = [
    *([mesh, pylasr.transform_with(mesh, "-")] if options.heights == "raw" else []),
    pylasr.rasterize(cell_m, cell_m, percentiles + shares, ofile=output),
    pylasr.rasterize(cell_m, cell_m, ["z_above2"], filter=["ReturnNumber == 1"], ofile=f"{output}.cover.tif"),
]
for stage in [pylasr.write_lax()] if options.index else stages:
    pipeline += stage
pipeline.set_sequential_strategy()
pipeline.set_progress(False)
if not (result := pipeline.execute(options.tiles))["success"]:
    sys.exit(str(result))
