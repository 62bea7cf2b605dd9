"""Reads an example's pixels as the trainer sees them."""

import numpy as np
from numpy.typing import NDArray

from impasto.dataset.buckets import read_framed
from impasto.dataset.training_set import Example


def read_frames(example: Example) -> NDArray[np.uint8]:
    """As `T, H, W, 3`."""
    return np.array(read_framed(example.file, example.framing))[None]
