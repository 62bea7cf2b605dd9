"""Truncated SVDs: of a product of two thin factors, exactly, and of a large matrix, by sampling."""

from typing import NamedTuple

import numpy as np

from impasto.models.tensors import Array, Arrays

# The randomized range finder of Halko, Martinsson and Tropp (2011), algorithm 4.4.
_OVERSAMPLING, _POWER_ITERATIONS = 16, 3


class Svd(NamedTuple):
    """`left * values @ right`, with the largest value first."""

    left: Array
    values: Array
    right: Array

    @property
    def energies(self) -> Array:
        """Each rank's part of the sum of the matrix's squared entries."""
        return np.square(self.values, dtype=np.float64)

    def factors(self, rank: int, inputs: tuple[int, ...]) -> Arrays:
        """Return the nearest LoRA of at most that rank. `inputs` includes any kernel."""
        # Factors of like size lose the least in fp16.
        roots = np.sqrt(self.values[:rank])
        up, down = self.left[:, :rank] * roots, roots[:, None] * self.right[:rank]
        return lora_factors(up, down, inputs)


def lora_factors(up: Array, down: Array, inputs: tuple[int, ...]) -> Arrays:
    """Shape two matrices as the factors of a linear layer or of a convolution."""
    ones = (1,) * len(inputs[1:])
    return {
        "down": np.ascontiguousarray(down).reshape(len(down), *inputs),
        "up": np.ascontiguousarray(up).reshape(*up.shape, *ones),
    }


def as_matrix(tensor: Array) -> Array:
    return tensor.reshape(len(tensor), -1)


def svd_of_product(up: Array, down: Array) -> Svd:
    """Decompose `up @ down` without multiplying it out."""
    (left, of_up), (right, of_down) = np.linalg.qr(up), np.linalg.qr(down.T)
    core = Svd(*np.linalg.svd(of_up.astype(np.float64) @ of_down.T, full_matrices=False))
    small_left, values, small_right = (each.astype(np.float32) for each in core)
    return Svd(left @ small_left, values, small_right @ right.T)


def leading_svd(matrix: Array, rank: int) -> Svd:
    """Estimate at least the first `rank` terms. A matrix always gives the same result."""
    width = min(rank + _OVERSAMPLING, *matrix.shape)
    probes = np.random.default_rng(0).standard_normal((matrix.shape[1], width), np.float32)
    basis = np.linalg.qr(matrix @ probes)[0]
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix @ np.linalg.qr((basis.T @ matrix).T)[0])[0]
    return svd_of_product(basis, basis.T @ matrix)
