"""A folder's share is what the sampler really draws from it."""

from collections import Counter

import pytest

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.shares import folder_shares
from impasto.dataset.synthetic import paint_sunsets
from tests.support.pictures import build


@pytest.mark.parametrize("balance", [True, False])
def test_shares_are_those_of_the_draws(tmp_path, balance):
    counts = {"faces": 4, "bodies/2_far": 3, "bodies/near": 3, "rare": 4, "others": 5}
    for seed, (name, count) in enumerate(counts.items()):
        paint_sunsets(tmp_path / name, count, [(64, 64)], seed=seed)
    folders = [
        {"path": tmp_path / "faces", "repeats": 3},
        {"path": tmp_path / "bodies"},
        {"path": tmp_path / "rare", "repeats": 0.5},
        {"path": tmp_path / "others", "regularisation": True, "balance": balance},
    ]
    data = build(folders, 0, resolution=64)
    order = BatchSampler(data.train, 1, seed=0)
    files = [order.batch(index)[0].example.file for index in range(order.batches_per_epoch)]
    drawn = Counter(file.relative_to(tmp_path).parts[0] for file in files)
    shares = folder_shares(data, len(folders))
    assert [each.share for each in shares] == pytest.approx(
        [drawn[folder["path"].name] / len(files) for folder in folders]
    )
    assert [each.pictures for each in shares] == [4, 6, 4, 5]
    assert [each.repeats for each in shares] == [(3,), (1, 2), (0.5,), (1,)]
