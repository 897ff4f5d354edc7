"""The variables as docs/variables.md defines them, in plain NumPy and scikit-image."""

import numpy as np
from skimage.feature import graycomatrix, graycoprops

PROPERTIES = {
    "Con": "contrast",
    "Diss": "dissimilarity",
    "Hom": "homogeneity",
    "Ene": "energy",
    "Ent": "entropy",
    "Mean": "mean",
    "Var": "variance",
    "Std": "std",
    "Cor": "correlation",
}


def highest(x, y, values, pixel_mm):
    """A raster of the highest value in each pixel, with -1 for empty ones."""
    column, row = x // pixel_mm - x.min() // pixel_mm, y // pixel_mm - y.min() // pixel_mm
    raster = np.full((row.max() + 1, column.max() + 1), -1)
    np.maximum.at(raster, (row, column), values)
    return raster


def variables(x, y, height, return_number, *, canopy_mm=2000, pixel_mm=1000, grey_mm=250):
    """Only the defined values, by name. All inputs are whole millimetres."""
    if not len(x):
        return {}
    canopy, first = height >= canopy_mm, return_number <= 1
    top = highest(x, y, height.clip(0), pixel_mm)
    top = top[top >= 0] / 1000
    out = {"GF": np.mean(~canopy), "TCHmean": top.mean(), "TCHsq": np.mean(top**2), "TCHsd": top.std()}
    if not canopy.any():
        return out | {"CC": 0}
    if first.any():
        out["CC"] = canopy[first].mean()
    x, y, h = x[canopy], y[canopy], height[canopy]
    for p in (1, 5, 10, 20, 25, 30, 40, 50, 60, 70, 75, 80, 90, 95, 99):
        out[f"H{p}"] = np.percentile(h / 1000, p)
    out |= {"Hmean": h.mean() / 1000, "Hsd": h.std() / 1000, "Hmax": h.max() / 1000, "Hcv": h.std() / h.mean()}
    span = h.max() - canopy_mm
    slices = np.minimum(10 * (h - canopy_mm) // span, 9) if span else np.full(len(h), 9)
    out |= {f"D{i}": np.mean(slices == i) for i in range(10)}

    edges = np.sort(h)[(len(h) - 1) * np.arange(1, 10) // 10]
    layers = (edges < h[:, None]).sum(axis=1)
    for i in np.unique(layers):
        image = highest(x[layers == i], y[layers == i], h[layers == i] // grey_mm, pixel_mm) + 1
        angles = np.arange(4) * np.pi / 4
        pairs = graycomatrix(image.astype(np.uint16), [1], angles, levels=image.max() + 1, symmetric=True)
        pairs = pairs[1:, 1:].sum(axis=3, keepdims=True)
        if pairs.any():
            out |= {f"{name}{i}": graycoprops(pairs, prop)[0, 0] for name, prop in PROPERTIES.items()}
    return out
