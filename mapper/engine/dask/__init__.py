"""All that knows Dask. It is slow to load, so a job that fits one process never imports this package."""
