"""Finds the pictures that are far from all others, by a unit vector for each."""

import numpy as np

# With fewer pictures, there is no telling what is usual.
LEAST_PICTURES = 8
# A picture's distance is to its third nearest, so that up to three alike strangers are found.
_NEIGHBOUR = 3
# An outlier's cosine distance is over this multiple of the median, plus the margin.
_FACTOR, _MARGIN = 1.5, 0.1
_COMPARED_AT_ONCE = 256


def find_outliers(vectors: np.ndarray) -> list[int]:
    """Return the rows that do not belong, the farthest first."""
    if len(vectors) < LEAST_PICTURES:
        return []
    distances = np.concatenate(
        [
            # The nearest is the picture itself.
            np.partition(1 - part @ vectors.T, _NEIGHBOUR)[:, _NEIGHBOUR].copy()
            for part in np.array_split(vectors, len(vectors) // _COMPARED_AT_ONCE + 1)
        ]
    )
    limit = _FACTOR * np.median(distances) + _MARGIN
    return [int(row) for row in np.argsort(-distances) if distances[row] > limit]
