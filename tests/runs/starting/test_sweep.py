from pathlib import Path
from unittest.mock import Mock

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.runs.outputs.export import private_names
from impasto.runs.starting import start, sweep
from impasto.runs.starting.sweep import Sweep, parse_sweep, start_sweep
from impasto_system.errors import Refused


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint_sunsets(tmp_path / "pictures", 2, ((64, 64),))
    model = write_random_model(family_spec("ddpm"), "tiny", tmp_path / "tiny").path
    return {"model": {"source": str(model)}, "data": {"folders": ["pictures"]}}


def test_each_combination_is_named_for_its_values():
    values = parse_sweep(["adapter.rank=8, 16,", "train.learning_rate = 1e-4,2e-4"])
    variants = Sweep(
        Path("/runs/cat"), {"train": {"steps": 5}, "save": {"name": "cat"}}, values
    ).variants()
    assert [variant.run.path.name for variant in variants] == [
        f"cat_rank-{rank}_learning_rate-{rate}" for rank in (8, 16) for rate in ("1e-4", "2e-4")
    ]
    assert variants[1].overrides == {
        "train": {"steps": 5, "learning_rate": "2e-4"},
        "adapter": {"rank": "8"},
        "save": {},
    }


def test_values_that_look_alike_get_folders_of_their_own(tmp_path):
    values = parse_sweep(['data.trigger="a, b/c", "a, b:c"'])
    assert values == {"data.trigger": ["a, b/c", "a, b:c"]}
    runs = [variant.run.path for variant in Sweep(tmp_path, {}, values).variants()]
    assert (len(set(runs)), {run.parent for run in runs}) == (2, {tmp_path})


@pytest.mark.parametrize("length", [60, 110, 140])
def test_no_path_of_a_sweep_is_too_long_for_windows(length):
    batch = Path("/runs").absolute() / "b".ljust(length - 6, "b")
    values = parse_sweep(["train.learning_rate=1e-4,2e-4", f"data.trigger={'a' * 30},{'a' * 31}"])
    runs = [variant.run for variant in Sweep(batch, {}, values).variants()]
    assert len(set(runs)) == 4
    for run in runs:
        adapter = run.adapter(run.path.name, "best-step-001000-high_noise")
        picture = run.bench / f"step-001000-x0.75-{'w' * 32}-seed{2**63}-0123456789.webp"
        assert max(len(str(adapter)), len(str(picture))) < 260


def test_windows_refuses_a_folder_that_leaves_no_room(monkeypatch):
    monkeypatch.setattr(sweep, "sys", Mock(platform="win32"))
    with pytest.raises(Refused, match="longer than Windows allows"):
        Sweep(Path("/", "b" * 200), {}, {"adapter.rank": ["1", "2"]}).variants()


def test_each_run_is_resolved_once_and_its_name_stays_private(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "resolve", resolve := Mock(wraps=start.resolve))
    monkeypatch.setattr(start, "find_ranks", lambda *_: (Mock(), ()))
    monkeypatch.setattr(sweep, "find_ranks", Mock())
    monkeypatch.setattr(start, "launch", lambda *_: Mock(follow=list))
    ahead = start_sweep(Sweep(tmp_path / "batch", shared, {"adapter.rank": ["1", "2"]}))
    assert [run.settings().adapter.rank for run in ahead.runs] == [1, 2]
    assert resolve.call_count == 2
    run = ahead.runs[0]
    assert run.settings().save.name == run.path.name
    assert run.path.name in private_names(run, run.settings())


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (["adapter.rank"], "has no values"),
        (["adapter.rnk=1,2"], "Did you mean adapter.rank"),
        (["adapter.rank=8"], "at least two values"),
        (["adapter.rank=8,x"], "cannot be 'x'"),
        (["train.learning_rate=0,001,0,002"], "the value 0 twice.* Decimals take a point"),
        (["train.steps=1,500, 2,600"], "a number with a comma in it"),
        (["adapter.rank=1,2", "adapter.rank=3,4"], "swept twice"),
        (["save.name=a,b"], "cannot be swept"),
        (["train.learning_rate=1e-4,0.0001"], "make the same run"),
        ([f"train.seed={','.join(map(str, range(65)))}"], "65 runs"),
        (["data.folders=pictures,gone"], "With data.folders=gone: "),
    ],
)
def test_one_bad_run_keeps_all_from_starting(tmp_path, shared, texts, cause):
    with pytest.raises(Refused, match=cause):
        start_sweep(Sweep(tmp_path / "batch", shared, parse_sweep(texts)))
    assert not (tmp_path / "batch").exists()
