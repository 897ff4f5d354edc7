"""The rasters that a run publishes."""
