from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.shuffle import permuted, shuffled
from tests.support.scans import epoch_of, examples_of

entries = st.tuples(st.sampled_from([64, 128, 192]), st.integers(1, 4))
data_sets = st.lists(entries, min_size=1, max_size=12).map(examples_of)
batch_sizes = st.integers(1, 9)
seeds = st.integers(0, 2**63 - 1)


@given(data_sets, batch_sizes, seeds, st.integers(0, 10**6))
def test_an_epoch_shows_each_example_as_often_as_it_repeats(examples, batch_size, seed, epoch):
    batches = epoch_of(BatchSampler(examples, batch_size, seed), epoch)
    draws = [draw for batch in batches for draw in batch]
    assert Counter(draw.example for draw in draws) == {each: each.repeats for each in examples}
    assert {draw.epoch for draw in draws} == {epoch}
    assert sorted(draw.slot for draw in draws) == list(range(len(draws)))
    assert all(len({draw.example.framing.bucket for draw in batch}) == 1 for batch in batches)
    assert all(len(batch) <= batch_size for batch in batches)
    short = [batch[0].example.framing.bucket for batch in batches if len(batch) < batch_size]
    assert len(short) == len(set(short))


@given(data_sets, batch_sizes, seeds)
def test_slots_do_not_depend_on_the_batch_size(examples, batch_size, seed):
    def draws(size):
        return {draw for batch in epoch_of(BatchSampler(examples, size, seed), 3) for draw in batch}

    assert draws(batch_size) == draws(1)


@given(data_sets, batch_sizes, seeds, st.integers(0, 30))
def test_a_batch_does_not_depend_on_those_asked_for_before(examples, batch_size, seed, index):
    order = BatchSampler(examples, batch_size, seed)
    walked = [order.batch(n) for n in range(index + 1)]
    assert BatchSampler(examples, batch_size, seed).batch(index) == walked[-1]


def test_epochs_and_seeds_give_other_orders_and_other_company():
    examples = examples_of([(64, 1)] * 20)

    def batches(seed, epoch):
        batches = epoch_of(BatchSampler(examples, 4, seed), epoch)
        return frozenset(frozenset(draw.slot for draw in batch) for batch in batches)

    assert len({batches(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9


def test_every_position_is_about_equally_likely():
    for count in (2, 5, 17):
        first = Counter(permuted(0, count, str(key)) for key in range(200 * count))
        assert all(140 < first[value] < 260 for value in range(count))


def test_a_huge_epoch_is_never_laid_out():
    order = BatchSampler(examples_of([(64, 10**7)] * 1000), 4, 0)
    assert order.batches_per_epoch == 10**10 // 4
    assert len(order.batch(10**12)) == 4


def test_the_order_never_changes():
    """Saved runs resume by these numbers, whatever is updated in between."""
    order = BatchSampler(examples_of([(64, 2), (128, 1), (64, 1), (128, 3), (64, 2)]), 2, 7)
    assert [[draw.slot for draw in order.batch(n)] for n in range(7)] == [
        [0],
        [1, 2],
        [3, 4],
        [8, 7],
        [6, 5],
        [0],
        [4, 3],
    ]
    assert "".join(shuffled("abcdefgh", "key")) == "egacbfhd"
