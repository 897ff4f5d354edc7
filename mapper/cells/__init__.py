"""Ground, footprints and variables: arrays in, arrays out, with no files and no Dask."""
