"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mapper.cli.arguments import load_config

Lidar = Annotated[
    list[str], Argument(metavar="LIDAR", help="LAS, LAZ, COPC or EPT: files, folders, globs, URLs or lists.")
]
PlotTable = Annotated[str, Argument(metavar="PLOTS", help="Field plots: CSV, Excel, GeoPackage, shapefile or GeoJSON.")]
PlotLidar = Annotated[
    list[str] | None,
    Option("--lidar", metavar="LIDAR...", help="Lidar to cut the plots from, if the table has no laz."),
]
ModelFolder = Annotated[str, Option(metavar="MODEL", help="Folder written by `mapper fit`.")]
KINDS = "hbm, mlr, mem, hbm-stepwise, linear, rf, or a network: mamba-small, mamba, msenet50, msenet14, pointnet."
Kind = Annotated[str, Option(metavar="KIND", help=KINDS)]
Output = Annotated[str, Option("--output", "-o", metavar="PATH", help="Where to write.")]
Cell = Annotated[float | None, Option(metavar="METRES", help="Cell size.  [default: the model's plot size, else 20]")]
Origin = Annotated[tuple[float, float] | None, Option(metavar="X Y", help="A corner of any cell.  [default: 0 0]")]
Align = Annotated[str | None, Option(metavar="RASTER", help="Take the CRS, origin and cell size from this raster.")]
Bounds = Annotated[
    tuple[float, float, float, float] | None, Option(metavar="W S E N", help="Map only the cells that touch this box.")
]
Crs = Annotated[str | None, Option("--crs", metavar="CRS", help="CRS of the map.  [default: the lidar's, in metres]")]
SourceCrs = Annotated[str | None, Option(metavar="CRS", help="CRS of files that lack one, such as EPSG:2154.")]
Delivery = Annotated[
    list[str] | None,
    Option(
        "--delivery", metavar="NAME=VALUE", help="Set crs, xy_unit, z_unit, ground, pipeline or exclude. Repeatable."
    ),
]
Heights = Annotated[
    str, Option(metavar="raw|normalized", help="Whether to subtract the ground, or take z as the height already.")
]
Settings = Annotated[
    list[str] | None, Option("--setting", metavar="NAME=VALUE", help="Change how variables are computed. Repeatable.")
]
Columns = Annotated[
    list[str] | None, Option("--column", metavar="NAME=COLUMN", help="The table's name for a column. Repeatable.")
]
Fill = Annotated[
    list[str] | None,
    Option("--fill", metavar="NAME=VALUE", help="For a blank or missing column, such as radius_m=15. Repeatable."),
]
Units = Annotated[
    list[str] | None,
    Option("--unit", metavar="NAME=UNIT", help="A column's unit, such as agb_mg_ha=kg/plot. Repeatable."),
]
Targets = Annotated[list[str], Option(metavar="COLUMN...", help="Columns to model, each as COLUMN or NAME=COLUMN.")]
Predictors = Annotated[
    list[str] | None,
    Option("--predictors", metavar="COLUMN...", help="Fit on these columns, such as 'h_*', and not on lidar."),
]
Fixed = Annotated[
    list[str] | None,
    Option("--fixed", metavar="TARGET=A,B", help="Fixed effects, in place of the stepwise search. Repeatable."),
]
Varying = Annotated[
    list[str] | None,
    Option("--varying", metavar="TARGET=A,B", help="Slopes that vary by site, in place of the search. Repeatable."),
]
Sampler = Annotated[
    list[str] | None,
    Option("--sampler", metavar="NAME=VALUE", help="Set chains, iterations, warmup or thin. Repeatable."),
]
Cv = Annotated[str, Option(metavar="auto|site|loo|K|none", help="How to cross-validate.")]
Split = Annotated[str | None, Option(metavar="COLUMN", help="Holds train, val and test, or the names of folds.")]
By = Annotated[list[str] | None, Option("--by", metavar="COLUMN...", help="Also give the scores by these columns.")]
Screening = Annotated[
    list[str] | None, Option("--screening", metavar="NAME=VALUE", help="Change which plots are left out. Repeatable.")
]
Training = Annotated[
    list[str] | None, Option("--training", metavar="NAME=VALUE", help="Change how a network is trained. Repeatable.")
]
Pretrain = Annotated[
    list[str] | None,
    Option("--pretrain", metavar="simulated|none|LIDAR...", help="What a network learns from before the plots."),
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where a network runs.")]
Seed = Annotated[int, Option(metavar="N", help="Seed of the random draws.")]
Workers = Annotated[int | None, Option(metavar="N", help="Worker processes.  [default: by the job and the machine]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS|FILE", help="Run on this Dask cluster.")]
TlsCaFile = Annotated[str | None, Option(metavar="FILE", help="The certificate of the cluster's authority.")]
TlsCert = Annotated[str | None, Option(metavar="FILE", help="This client's certificate.")]
TlsKey = Annotated[str | None, Option(metavar="FILE", help="This client's private key.")]
Wait = Annotated[float | None, Option(metavar="SECONDS", help="How long a cluster may lack workers.  [default: 300]")]
Scratch = Annotated[str | None, Option(metavar="FOLDER", help="For the points near seams.  [default: in the output]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what mapper wrote there before.")]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", is_eager=True, callback=load_config, help="Read options from a file.")
]
