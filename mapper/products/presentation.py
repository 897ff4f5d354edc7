"""What presents a product's rasters: a QGIS style for each COG, and the report."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from mapper import crs
from mapper.cells.variables import COLUMN
from mapper.products.carbon import POOLS
from mapper.products.colours import FLAG_COLOURS, SHOWN_VARIABLE, Ramp, flag_classes
from mapper.products.layers import Layer
from mapper.products.pages import render, template_text
from mapper.products.pictures import LEVELS, Pictures
from mapper.products.stored import Product
from mapper.products.totals.rows import Row
from mapper.products.totals.table import own_correlations, totals_table
from mapper.products.totals.zones import Zone
from mapper.products.writer import REPORT_NAME, style_name
from mapper.quality import Quality

_CLASS_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#999933", "#882255")
_MOST_CLASSES = 1000


def present(product: Product, flagged_cells: Mapping[str, int], cells: int, *, with_report: bool) -> list[Row]:
    """Gives the totals of the whole map."""
    layers = [layer for layer in product.layers.values() if layer.has_cog]
    ramps = {layer.name: Ramp.of(product, layer.name) for layer in layers if layer.dtype.startswith("float")}
    for layer in layers:
        style = {"ramp": ramps[layer.name]} if layer.name in ramps else {"classes": _classes(product, layer)}
        band = COLUMN[SHOWN_VARIABLE] + 1 if layer.bands else 1
        render(product.folder / style_name(layer.name), "style.qml", style | {"band": band})
    if not with_report:
        return []
    correlations = own_correlations(product)
    rows = totals_table(product, [Zone.whole_map(product.raster)], correlations) if correlations else []
    script = template_text("viewer.js")
    values = {
        "title": product.description.title,
        "about": product.description,
        "rows": rows,
        "warnings": list(dict.fromkeys(row["warning"] for row in rows if row["warning"])),
        "layers": product.layers,
        "pools": POOLS,
        "flagged_cells": flagged_cells,
        "cells": cells,
        "crs": crs.label(product.raster.crs),
        "cell_m": product.raster.geotransform[1],
        "viewer": _viewer(product, ramps),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    render(product.folder / REPORT_NAME, "map.html", values)
    return rows


def _classes(product: Product, layer: Layer) -> list[tuple[int, str, str]]:
    """The value, colour and label of each."""
    if layer.name != "quality":
        names = enumerate(layer.attributes[f"{layer.name}_names"][:_MOST_CLASSES])
        return [(i + 1, _CLASS_COLOURS[i % len(_CLASS_COLOURS)], name) for i, name in names]
    found = {value for chunk in product.chunks_of("quality") for value in np.unique(product.read("quality", chunk))}
    values, colours = np.array(sorted(found), np.uint16), list(FLAG_COLOURS.values())
    pairs = zip(values.tolist(), flag_classes(values), strict=True)
    return [(value, colours[number], Quality(value).label or "clean") for value, number in pairs]


def _viewer(product: Product, ramps: Mapping[str, Ramp]) -> dict[str, Any]:
    description = product.description
    quantities = [name for t in description.targets for name in (t, *(c.name for c in description.carbon_of(t)[:1]))]
    names = [description.layer(name) + end for name in quantities for end in ("", "_sd")] or [
        "metrics",
        "pulse_density",
    ]
    pictures, views = Pictures(product, len(names) + 1), []
    for name in names:
        layer, ramp = product.layers[name], ramps[name]
        title, units = (
            (f"{SHOWN_VARIABLE}, the height of the canopy", "m") if layer.bands else (layer.long_name, layer.units)
        )
        view = {"name": name, "title": title, "units": units, "image": pictures.values(name, ramp)}
        views.append(view | {"ramp": ramp, "palette": ramp.palette(LEVELS).tolist()})
    image, shown = pictures.flags()
    classes = [(flag.label or "clean", colour) for flag, colour in FLAG_COLOURS.items()]
    views.append({"name": "quality", "title": "quality flags", "image": image, "classes": [classes[n] for n in shown]})
    west, cell_m, _, north, _, _ = product.raster.geotransform
    return {"views": views, "west": west, "north": north, "pixel_m": cell_m * pictures.step, "box": pictures.box}
