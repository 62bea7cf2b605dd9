# NVIDIA. The host needs the driver and the NVIDIA Container Toolkit.
services:
  impasto:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              # `utility` brings nvidia-smi, by which the card is found.
              capabilities: [gpu, compute, utility]
