"""Heights over the ground triangulation, then 26 variables at 20 m, on one thread: lasr.py OUT.tif FILE...

lasR cannot slice a cell by its own highest point, so shares above ten fixed heights take the place of D0 to D9.
"""

import sys

import pylasr

output, *tiles = sys.argv[1:]
percentiles = [f"z_p{percent}" for percent in (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95)]
shares = [f"z_above{height_m}" for height_m in (2, *range(3, 31, 3))]

mesh = pylasr.triangulate(filter=["Classification == 2"])
pipeline = pylasr.reader_coverage()
for stage in (
    mesh,
    pylasr.transform_with(mesh, "-"),
    pylasr.rasterize(20, 20, percentiles + shares, ofile=output),
    pylasr.rasterize(20, 20, ["z_above2"], filter=["ReturnNumber == 1"], ofile=f"{output}.cover.tif"),
):
    pipeline += stage
pipeline.set_sequential_strategy()
pipeline.set_progress(False)
if not (result := pipeline.execute(tiles))["success"]:
    sys.exit(str(result))
