"""Record what lme4 and brms make of made-up plots: python record_mixed.py RSCRIPT

RSCRIPT is that of an environment with conda-forge's r-lme4, r-brms, r-jsonlite and cxx-compiler on PATH.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent

rng = np.random.default_rng(0)
sites = np.repeat(np.arange(10), [6, 12, 12, 13, 7, 9, 15, 3, 10, 11])
logs = rng.normal(2, 0.4, (len(sites), 3))
effects = rng.multivariate_normal([0, 0, 0], [[0.06, 0.02, 0], [0.02, 0.08, -0.02], [0, -0.02, 0.08]], 10)[sites]
slopes = (logs[:, 1:] - 2) * effects[:, 1:]
y = np.exp(
    3 + 0.7 * logs[:, 0] + 0.3 * logs[:, 1] + effects[:, 0] + slopes.sum(axis=1) + rng.normal(0, 0.15, len(sites))
)
table = np.column_stack([sites, y, np.exp(logs)])
np.savetxt(HERE / "mixed.csv", table, "%.5g", ",", header="site,y,a,b,c", comments="")
script = HERE.parents[1] / "benchmarks/peers/brms.R"
subprocess.run([sys.argv[1], script, HERE / "mixed.csv", "a,b", "b,c", "3", "2", HERE / "mixed.json"], check=True)
