# For the scheduler and the workers: export DASK_CONFIG=/path/to/this/file
distributed:
  admin:
    # The decoder holds the GIL for long, which Dask would report at every turn.
    tick: {limit: 60s}
    system-monitor:
      gil: {enabled: false}
  worker:
    profile: {enabled: false}
  nanny:
    pre-spawn-environ:
      # Dask's own value trims the heap so eagerly that every batch of points faults its pages in again.
      MALLOC_TRIM_THRESHOLD_: null
