# For GPU workers. torch's wheels bring CUDA 13, and the host its driver. From the project's root:
#   docker build --file deploy/cuda.Dockerfile --tag mapper:cuda .
FROM python:3.15-slim-trixie
# Triton compiles its launcher with a C compiler.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev libexpat1 && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/mapper
COPY pyproject.toml README.md deploy/constraints.txt deploy/dask.yaml ./
COPY mapper mapper
RUN pip install --no-cache-dir --constraint constraints.txt '.[cuda13]' && useradd --create-home --uid 1000 mapper
USER 1000
WORKDIR /home/mapper
ENV DASK_CONFIG=/opt/mapper/dask.yaml NUMBA_CACHE_DIR=/tmp/numba MAPPER_CACHE=/tmp/mapper TRITON_CACHE_DIR=/tmp/triton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["mapper", "--help"]
