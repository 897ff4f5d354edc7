# For the client, the scheduler and CPU workers. From the project's root:
#   docker build --file deploy/cpu.Dockerfile --tag mapper:cpu .
FROM python:3.15-slim-trixie
# rasterio's wheel needs libexpat.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/mapper
COPY pyproject.toml README.md deploy/constraints.txt deploy/dask.yaml ./
COPY mapper mapper
RUN pip install --no-cache-dir --constraint constraints.txt . && useradd --create-home --uid 1000 mapper
USER 1000
WORKDIR /home/mapper
ENV DASK_CONFIG=/opt/mapper/dask.yaml NUMBA_CACHE_DIR=/tmp/numba MAPPER_CACHE=/tmp/mapper
CMD ["mapper", "--help"]
