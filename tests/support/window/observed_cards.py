"""The observed window on a made-up machine with two cards of one maker, and one of another."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from impasto.runs.processes import ranks
from tests.support.window import observed

if __name__ == "__main__":
    ranks.usable_gpus = lambda: [
        ranks.UsableGpu(0, "NVIDIA GeForce RTX 4090", 24, "cuda"),
        ranks.UsableGpu(1, "NVIDIA GeForce RTX 3090", 24, "cuda"),
        ranks.UsableGpu(2, "AMD Radeon RX 7900 XTX", 24, "rocm"),
    ]
    observed.main()
