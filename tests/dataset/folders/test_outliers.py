import numpy as np
import pytest

from impasto.dataset.folders.outliers import find_outliers


def vectors(*sizes):
    """Groups of alike pictures, each unrelated to the others."""
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.normal(size=200) + rng.normal(0, 0.4, (n, 200)) for n in sizes])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((300, 1, 3), [300, 301, 302, 303]),
        ((20, 4), []),
        ((1,) * 12, []),
        ((6, 1), []),
    ],
    ids=["strangers", "a second subject", "all different", "too few"],
)
def test_only_a_few_strangers_are_outliers(sizes, expected):
    assert sorted(find_outliers(vectors(*sizes))) == expected
