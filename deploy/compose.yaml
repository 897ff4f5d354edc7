# A cluster on one machine. No port is published. docs/clusters.md says how to use it.
name: mapper

x-tls: &tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: /tls/ca.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: /tls/key.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: /tls/key.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: /tls/cert.pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: /tls/key.pem

x-common: &common
  image: mapper:cpu
  build: {context: .., dockerfile: deploy/cpu.Dockerfile}
  # So that the keys can be read, and the outputs are yours.
  user: ${MAPPER_USER:?Set it to the output of echo $$(id -u):$$(id -g)}
  init: true
  working_dir: /data
  volumes:
    - ${MAPPER_TLS:?Set it to a folder made by certificates.sh}:/tls:ro
    - ${MAPPER_FOLDER:?Set it to the folder of your lidar, model and output}:/data
  environment:
    <<: *tls
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_ENDPOINT_URL:

services:
  scheduler:
    <<: *common
    environment: *tls
    restart: unless-stopped
    command: dask scheduler --protocol tls --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0

  workers:
    <<: *common
    restart: unless-stopped
    command: >-
      dask worker tls://scheduler:8786 --nworkers ${MAPPER_WORKERS:-4} --nthreads 1 --memory-limit 0
      --no-dashboard --dashboard-address 127.0.0.1:0

  gpus:
    <<: *common
    profiles: [gpu]
    image: mapper:cuda
    build: {context: .., dockerfile: deploy/cuda.Dockerfile}
    restart: unless-stopped
    # With the address of the CPU workers, it counts as their node.
    network_mode: service:workers
    command: >-
      dask cuda worker tls://scheduler:8786 --resources GPU=1 --memory-limit 0
      --no-dashboard --dashboard-address 127.0.0.1:0
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  mapper:
    <<: *common
    profiles: [client]
    depends_on: [scheduler, workers]
    entrypoint: [mapper]
