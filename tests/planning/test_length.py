"""train.quality and train.minutes: what they choose, what they say, and the time that is shown."""

import json
from dataclasses import replace

import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.duration import Pace
from impasto.planning.footprint import Speeds
from impasto.planning.hardware import Hardware
from impasto.planning.length import expected_plan, fit_length
from impasto.planning.resolve import resolve, resolve_sketch
from impasto.planning.speed_records import Correction, keep_correction, keep_speeds, read_record
from impasto.runs.folder import RunFolder
from impasto.runs.starting.outlook import outlook
from impasto.runs.starting.resuming import resumed
from impasto.settings.config_file import write_config
from impasto.settings.overrides import BadSetting, build_settings, merge, parse_assignments
from impasto.settings.presets import write_preset
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.home import cache_folder
from impasto_system.progress import SILENT

CARD = {"vram_gib": 24, "ram_gib": 64}
PACE = Pace(start=60, step=1, validation=2, picture=3, save=1)


def sketch(*assignments):
    """SDXL on 20 pictures of 1024 px."""
    return resolve_sketch(parse_assignments(["model.source=sdxl", *assignments]), **CARD)[0]


def fitted(*assignments):
    job = sketch(*assignments)
    return fit_length(job.given, job.settings, job.model.spec, job.data, PACE)


@pytest.fixture
def small_run(tmp_path):
    paint_sunsets(tmp_path / "pictures", 12, ((64, 64),))
    model = write_random_model(family_spec("sd15"), "tiny", tmp_path / "model")
    data = {"folders": [tmp_path / "pictures"]}
    return {"model": {"source": str(model.path)}, "data": data, "device": {"backend": "cpu"}}


@pytest.mark.parametrize(
    ("quality", "chosen"),
    [("draft", (800, 160, 512)), ("standard", (1600, 160, None)), ("finest", (3100, 310, None))],
)
def test_a_quality_sets_the_length_and_the_small_copies(quality, chosen):
    settings = sketch(f"train.quality={quality}").settings
    assert (settings.train.steps, settings.sample.every, settings.data.small_resolution) == chosen
    assert (settings.data.resolution, settings.sample.width) == (1024, 1024)


def test_small_steps_are_estimated_to_take_less_time():
    def seconds(*assignments):
        return outlook(sketch("sample.every=0", *assignments), **CARD).seconds

    copies = "data.small_resolution=512"
    assert seconds() > seconds(copies, "data.small_share=0.3") > seconds(copies) > seconds() / 4


def test_a_quality_says_what_it_could_not_do(small_run):
    def said(*assignments):
        return outlook(resolve(merge(small_run, parse_assignments(assignments)))).choice

    assert "as the pictures are too small to shrink" in said("train.quality=draft")
    assert "as you set in place of Finest's own" in said("train.quality=finest", "train.steps=9")
    assert said("train.steps=9") == "Standard: 9 steps, as you set. All are at full size."


def test_minutes_hold_the_start_the_steps_and_the_pauses():
    settings = fitted("train.minutes=20")
    # 11 rounds, each with a validation, 3 samples and a save, leave 1,008 s.
    assert (settings.train.steps, settings.save.every) == (1000, 100)
    assert (settings.train.warmup_steps, settings.train.minutes) == (50, None)
    assert PACE.run_seconds(settings) == 60 + 1000 + 11 * 12


def test_a_short_time_is_not_spent_on_samples_unless_they_are_asked_for():
    assert (fitted("train.minutes=3").train.steps, fitted("train.minutes=3").save.every) == (70, 24)
    own = fitted("train.minutes=3", "sample.every=10")
    assert (own.train.steps, own.sample.every) == (50, 10)


def test_minutes_are_the_limit_of_a_run_that_ends_by_its_verdict():
    long, short = (fitted(f"train.minutes={n}", "train.until=good") for n in (60, 0.1))
    assert (long.train.steps > 2000, long.sample.every) == (True, 160)
    assert 0 < short.sample.every < short.train.steps
    assert fitted("train.minutes=0.1", "train.until=good", "sample.every=25").train.steps == 30


def test_pictures_shrink_only_as_far_as_the_time_demands():
    usual = outlook(sketch("sample.every=0"), **CARD).seconds / 60

    def chosen(share, *assignments):
        job = sketch(f"train.minutes={share * usual}", "sample.every=0", *assignments)
        return job.settings.data.small_resolution, job.settings.train.steps >= 1600

    assert [chosen(share) for share in (1.05, 0.92, 0.3)] == [
        (None, True),
        (768, True),
        (768, False),
    ]
    assert chosen(0.3, "train.quality=finest") == (None, False)


def test_too_little_time_and_too_much_are_both_said():
    short, fine, long = (outlook(sketch(f"train.minutes={n}"), **CARD) for n in (0.5, 30, 9000))
    assert "Even the shortest run" in short.shortfall
    assert "10 steps are too few to learn much" in short.shortfall
    assert (fine.shortfall, fine.seconds) == (None, pytest.approx(1790, abs=10))
    assert "6,400 steps, since more would not help" in long.choice


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        (["train.minutes=5", "train.steps=5"], "train.steps and train.minutes are both set"),
        (["train.minutes=5", "train.epochs=5"], "train.epochs and train.minutes are both set"),
        (["train.minutes=0"], "train.minutes cannot be"),
        (["data.small_resolution=1024"], "lower than data.resolution"),
        (["data.small_resolution=8"], "32 or more"),
        (["data.small_share=0.5"], "does nothing without data.small_resolution"),
    ],
)
def test_what_cannot_work_is_refused(assignments, cause):
    with pytest.raises(BadSetting, match=cause):
        sketch(*assignments)


def test_resuming_never_chooses_again(small_run, tmp_path):
    choices = merge(small_run, {"train": {"minutes": 20}, "sample": {"every": 0}})
    run = RunFolder(tmp_path / "run")
    job = resolve(choices)
    write_config(run.config, job.settings)
    write_preset(run.choices, choices)
    timing = expected_plan(job.settings, job.model, job.data)[1]
    keep_correction("CPU", timing.kind, Correction(start=1, step=3))
    assert resolve(choices).settings.train.steps < job.settings.train.steps / 2
    for changes in ({}, choices):
        assert resumed(run, changes, SILENT).settings == job.settings
    with pytest.raises(BadSetting, match="this one has its length"):
        resumed(run, {"train": {"minutes": 2}}, SILENT)


def test_the_estimate_rests_on_the_best_that_is_known_of_this_card():
    job = sketch()
    timing = replace(expected_plan(job.settings, job.model, job.data, **CARD)[1], device="RTX")
    keep_speeds("another", Speeds(tflops=1))
    guessed = timing.pace(job.settings)
    assert timing.basis == "guess"

    keep_speeds("RTX", Speeds(tflops=200))
    keep_correction("RTX", "another model", Correction(start=9, step=9))
    measured = timing.pace(job.settings)
    assert (timing.basis, measured.step < guessed.step) == ("card", True)

    for step in (100, 2, 50, 1):
        keep_correction("RTX", timing.kind, Correction(start=1, step=step))
    assert (timing.basis, timing.pace(job.settings).step) == ("runs", 2 * measured.step)


def test_a_damaged_record_is_an_empty_one():
    keep_correction("RTX", "sdxl", Correction(start=1, step=1))
    (file,) = (cache_folder() / "speeds").iterdir()
    file.write_text(file.read_text().replace("1.0", "-1"))
    assert not read_record("RTX").corrections


def test_a_backend_that_cannot_pin_does_so_only_if_asked():
    hardware, policy = Hardware(Host(), None), get_backend("cuda").policy(Host(), None)

    def pinned(policy, **memory):
        return hardware.budget(policy, build_settings({"memory": memory}), 8, 32).pin_gib

    unable = replace(policy, pinning=False)
    assert pinned(unable) == 0 < pinned(unable, overlap=True) == pinned(policy)


def test_the_terminal_shows_the_time_before_any_run(impasto, tmp_path):
    arguments = "plan", "--model", "sdxl", "--vram", 24, "--ram", 64, "--quality", "draft"
    said = " ".join(impasto(*arguments).stdout.split())
    assert "Draft: 800 steps. The noisiest 75 % use 512 px copies" in said
    assert "min in all, with loading and samples. A rough guess" in said
    paint_sunsets(tmp_path / "five", 5, ((64, 64),))
    own = json.loads(impasto(*arguments, "--data", tmp_path / "five", "--json").stdout)
    assert (own["pictures_read"], own["steps"], own["small_resolution"]) == (True, 390, None)


def test_intervals_in_epochs_become_steps():
    intervals = "save.every_epochs=2", "sample.every_epochs=3", "train.batch_size=2"
    for settings in (sketch(*intervals).settings, fitted(*intervals, "train.minutes=30")):
        every = settings.save.every, settings.validation.every, settings.sample.every
        assert every == (20, 20, 30)
        assert settings.save.every_epochs is None
    uneven = sketch("validation.every_epochs=1", "train.batch_size=1", "train.accumulation=3")
    assert uneven.settings.validation.every == 7
    with pytest.raises(BadSetting, match="both set"):
        sketch("save.every=5", "save.every_epochs=1")


def test_a_run_resumes_with_an_interval_in_epochs(small_run, tmp_path):
    given = {"train": {"batch_size": 4}, "validation": {"pictures": 0}, "save": {"every": 5}}
    run = RunFolder(tmp_path / "run")
    write_config(run.config, resolve(merge(small_run, given)).settings)
    assert resumed(run, {"save": {"every_epochs": 2}}, SILENT).settings.save.every == 6
