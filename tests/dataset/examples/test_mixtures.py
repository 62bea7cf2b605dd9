"""Prior examples and extra resolutions: what joins a data set's own pictures."""

from collections import Counter
from dataclasses import replace

import pytest

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.training_set import build_training_set
from impasto.dataset.synthetic import paint_sunsets
from impasto.settings.overrides import BadSetting, build_settings
from tests.support.pictures import build, put
from tests.support.scans import epoch_of, examples_of


def against_the_model(folders, subject, trigger="ohwx"):
    data = {"folders": folders, "resolution": 64, "trigger": trigger}
    prior = {"target": "model", "subject": subject}
    return build_training_set(build_settings({"data": data, "prior": prior}), 16)


def test_each_picture_is_trained_once_at_each_size_unless_held_out(tmp_path):
    paint_sunsets(tmp_path / "large", 4, [(128, 128)])
    (small,) = paint_sunsets(tmp_path / "small", 1, [(64, 64)], seed=1)
    built = build([tmp_path], 0, resolution=128, extra_resolutions=[64, 32, 32])
    assert Counter(each.framing.bucket[0] for each in built.train) == {128: 4, 64: 5, 32: 5}
    assert sum(each.file == small for each in built.train) == 2

    built = build([tmp_path / "large"], 1, resolution=128, extra_resolutions=[64])
    (held_out,) = built.validation
    assert (held_out.framing.bucket, len(built.train)) == ((128, 128), 6)
    assert held_out.digest not in {each.digest for each in built.train}
    assert "duplicate" not in built.notices[-1]


def test_regularisation_pictures_are_only_priors(tmp_path):
    paint_sunsets(tmp_path, 3)
    paint_sunsets(tmp_path / "others", 30, seed=1)
    folders = [tmp_path, {"path": tmp_path / "others", "regularisation": True}]
    built = build(folders, trigger="ohwx")
    priors = [each for each in built.train if each.is_prior]
    assert (len(built.own), len(priors), built.held_out) == (3, 30, False)
    assert set(built.validation) == set(built.own)
    assert not any("ohwx" in each.captions[0] for each in priors)
    assert against_the_model(folders, "dog").train == built.train


@pytest.mark.parametrize(
    ("subject", "captions"),
    [("dog", ["a dog on a mat", "dog, snow", "dog"]), ("", ["a on a mat", "snow", ""])],
)
def test_the_frozen_model_is_asked_without_the_trigger(tmp_path, subject, captions):
    for name, caption in (("a", "a Ohwx on a mat"), ("b", "snow"), ("c", None)):
        put(tmp_path / f"{name}.png", caption=caption)
    built = against_the_model([tmp_path], subject)
    assert [each.captions[0] for each in built.train if each.is_prior] == captions
    assert built.own == build([tmp_path], trigger="ohwx").train


def test_priors_that_cannot_work_are_refused(tmp_path):
    put(tmp_path / "a.png")
    with pytest.raises(BadSetting, match="no trigger word and no regularisation"):
        against_the_model([tmp_path], "dog", trigger="")
    with pytest.raises(BadSetting, match="nothing new to learn"):
        build([{"path": tmp_path, "regularisation": True}])
    with pytest.raises(BadSetting, match="get no trigger word"):
        build([tmp_path, {"path": tmp_path / "old", "regularisation": True, "trigger": "x"}])


@pytest.mark.parametrize("sides", [[64] * 2, [64] * 50, [64] * 40 + [128] * 9 + [192]])
def test_an_epoch_has_as_many_priors_as_own_and_all_get_their_turn(sides):
    examples = examples_of([(64, 2)] * 5 + [(side, 1) for side in sides])
    examples[5:] = [replace(each, is_prior=True) for each in examples[5:]]
    order, seen = BatchSampler(examples, 3, seed=1), set()
    for epoch in range(6):
        batches = epoch_of(order, epoch)
        assert all(len({draw.example.kind for draw in batch}) == 1 for batch in batches)
        draws = [draw for batch in batches for draw in batch]
        assert Counter(draw.example.is_prior for draw in draws) == {False: 10, True: 10}
        assert sorted(draw.slot for draw in draws) == list(range(20))
        seen |= {draw.example for draw in draws}
    assert seen == set(examples)


def test_clips_and_pairs_have_batches_of_their_own():
    plain = examples_of([(64, 1)] * 6)
    mixed = [*plain[:2], *(replace(each, frames=5) for each in plain[2:4])]
    mixed += [replace(each, before=each.file) for each in plain[4:]]
    batches = epoch_of(BatchSampler(mixed, 6, seed=0), 0)
    assert sorted(sorted(draw.example.digest for draw in batch) for batch in batches) == [
        ["0", "1"],
        ["2", "3"],
        ["4", "5"],
    ]
