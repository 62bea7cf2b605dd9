# On its own this runs on the CPU. Add compose.cuda.yaml or compose.rocm.yaml for a GPU.
name: impasto

services:
  impasto:
    build:
      context: ../..
      dockerfile: installers/docker/Dockerfile
    image: impasto:local
    pull_policy: build
    init: true
    user: ${IMPASTO_USER:-1000:1000}
    shm_size: 8gb
    # Time for a run to save before the container is killed.
    stop_grace_period: 2m
    environment:
      - HF_TOKEN
      - HF_ENDPOINT
      - HTTPS_PROXY
      - PIP_INDEX_URL
    volumes:
      - type: bind
        source: ${IMPASTO_WORKSPACE:?set it to the folder that holds your pictures and runs}
        target: /workspace
      - state:/state
      - cache:/state/cache
      - models:/models

volumes:
  state:
  cache:
  models:
