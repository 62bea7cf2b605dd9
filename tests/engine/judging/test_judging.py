"""The judge in a run: what it measures, what follows from its verdict, and that it does no harm."""

import contextlib
import io
import itertools

import pytest
import skimage.data
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from safetensors.torch import load_file

from impasto.engine import jobs
from impasto.engine.judging import judge
from impasto.engine.judging.measures import Describer, Measurer, Photos
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.sampling.decoder import Decoder
from impasto.engine.sampling.sampler import Sampler
from impasto.models.hub.pinned import fetch_judge_model
from impasto.runs import checkpoints, events
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.state import read_state
from impasto.settings.schema import JudgeSettings
from impasto_system.files import WriteFailed
from impasto_system.progress import SILENT
from tests.support.rig import assert_same, at_step
from tests.support.training import steps_of

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

JUDGED = "judge.rounds=2", "sample.every=1", "validation.every=0"
PHOTOS = "astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field"


@pytest.fixture
def likeness(monkeypatch):
    """Give each step this likeness, whatever it draws."""

    def script(*values):
        def measure(_, step, drawn):
            gains = (values[step],) * 4
            return events.Judgement(
                step=step, gains=gains, following=1, scenes=3, copying=0, leak=0
            )

        monkeypatch.setattr(Measurer, "__call__", measure)

    return script


def judge_later(rig):
    with contextlib.closing(RunLink(rig.run)) as link:
        jobs.judge_run(link, rig.settings, rig.model, rig.data, rig.plan, rig.device)
    return read_state(rig.run)


def edits_of(photo):
    width, height = photo.size
    photo.save(rough := io.BytesIO(), "JPEG", quality=15)
    return [
        photo.crop((width // 8, height // 8, 7 * width // 8, 7 * height // 8)),
        photo.crop((0, 0, 2 * width // 3, 2 * height // 3)),
        photo.rotate(12),
        photo.filter(ImageFilter.GaussianBlur(3)),
        photo.convert("L"),
        ImageOps.mirror(photo),
        ImageEnhance.Brightness(photo).enhance(0.6),
        Image.open(rough),
    ]


@pytest.mark.slow
def test_crops_and_edits_of_a_real_photo_are_more_like_it_than_other_photos():
    describe = Describer(fetch_judge_model(JudgeSettings().model, SILENT))
    photos = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOS]
    features = list(map(describe, photos))
    for photo, own in zip(photos[:4], features, strict=False):
        like = Photos([own]).likeness
        edited = min(like(describe(edit)).mean() for edit in edits_of(photo))
        assert edited > max(like(other).mean() for other in features if other is not own)


def test_the_best_checkpoint_is_saved_kept_and_exported(rig, likeness):
    likeness(0, 0.5, 0.9, 0.7, 0.6, 0.5, 0.4)
    rig = rig("ddpm", *JUDGED, "train.steps=6", "save.every=5", "save.keep=1", "save.dtype=fp32")
    with pytest.raises(Interrupted):
        rig.train(at_step(3, "pause"))
    rig.train()
    assert steps_of(list_checkpoints(rig.run)) == [2, 6]
    assert read_state(rig.run).best_step == 2
    for tag, step in (("best", "2"), ("", "6")):
        exported = load_file(rig.run.adapter("tiny", tag))
        layer = "mid_block.resnets.0.conv1"
        assert_same(exported[f"unet.{layer}.lora_A.weight"], rig.weights(step)[f"{layer}.down"])
    assert len(list(rig.run.path.glob("*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("rule", "end", "why"),
    [
        ("train.until=good", 7, "it has stopped improving"),
        ("validation.patience=2", 5, "likeness has not risen in 2 judgements"),
    ],
)
def test_a_run_ends_by_the_verdict(rig, likeness, rule, end, why):
    likeness(0, 0.3, 0.6, *[0.9] * 20)
    rig = rig("ddpm", *JUDGED, "validation.every=9", "train.steps=20", rule).train()
    assert len(rig.losses()) == end
    assert why in rig.notices()
    assert rig.run.adapter("tiny").exists()
    assert rig.run.adapter("tiny", "best").exists()


def test_judging_changes_no_weight_and_reads_the_samples_back(rig, monkeypatch):
    drawn, pictures = [], Sampler.pictures
    monkeypatch.setattr(
        Sampler,
        "pictures",
        lambda own, columns, *a: drawn.extend(columns) or pictures(own, columns, *a),
    )
    options = "data.trigger=ohwx", "train.ema=0.5"
    judged = rig("sd15", *options, "sample.every=2", "judge.rounds=1").train()
    assert_same(judged.weights(), rig("sd15", *options, name="b").train().weights())
    assert (list(read_state(judged.run).judgements), drawn) == ([0, 2, 4], [])


@pytest.mark.parametrize("method", ["train.ema=0.5", "train.method=dora", "train.method=full"])
def test_judging_afterwards_sees_what_judging_in_the_run_saw(rig, method):
    options = method, "judge.rounds=2", "save.every=1", "save.keep=9", "train.learning_rate=0.01"
    during = read_state(rig("ddpm", *options, "sample.every=1").train().run).judgements
    later = judge_later(rig("ddpm", *options, name="b").train()).judgements
    assert list(later) == [0, 1, 2, 3, 4]
    assert len({each.gains for each in later.values()}) == 5
    for step, each in during.items():
        assert later[step].gains == pytest.approx(each.gains, abs=0.02)


def test_judging_afterwards_exports_the_best_and_loses_no_result(rig, likeness):
    likeness(0, 0.9, 0.5, 0.4, 0.3)
    finished = rig("ddpm", "judge.rounds=2", "save.every=1").train()
    before = finished.run.adapter("tiny", "best").read_bytes()
    with contextlib.closing(RunLink(finished.run)) as link:
        link.emit(events.Ended(outcome="finished"))
        link.emit(events.Started(task="judge", pid=1, owner=None, backend="cpu", device="CPU"))
    assert judge_later(finished).best_step == 1
    assert finished.run.adapter("tiny", "best-step-000004").read_bytes() == before
    assert finished.run.adapter("tiny", "best").read_bytes() != before


@pytest.mark.parametrize(
    ("owner", "name", "error", "notice"),
    [
        (Measurer, "__call__", ValueError, "The run goes on unjudged"),
        (judge, "fetch_judge_model", OSError, "judged by colours and shapes alone"),
    ],
)
def test_a_judge_that_fails_does_not_fail_the_run(rig, monkeypatch, owner, name, error, notice):
    def fail(*_):
        raise error

    monkeypatch.setattr(owner, name, fail)
    judged = rig("ddpm", *JUDGED).train()
    assert judged.notices().count(notice) == 1
    assert_same(judged.weights("best"), judged.weights("4"))


def test_a_card_with_no_room_for_the_probes_trains_on(rig, monkeypatch):
    calls, decode = itertools.count(), Decoder.__call__

    def hungry(decoder, latent):
        if next(calls) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return decode(decoder, latent)

    monkeypatch.setattr(Decoder, "__call__", hungry)
    judged = rig("ddpm", *JUDGED).train()
    assert len(judged.losses()) == 4
    assert "Step 4 was not judged. The card ran out of memory" in judged.notices()


def test_a_best_checkpoint_that_copies_is_tried_at_lower_strengths(rig, monkeypatch):
    sizes, look = [], judge.Judge.look

    def measure(_, step, drawn):
        gains, copying = (0.9 * bool(step),) * 4, len(sizes) < 2
        return events.Judgement(
            step=step, gains=gains, following=1, scenes=3, copying=copying, leak=0
        )

    def noting(own, step):
        with own._trainer.eval_weights(0):
            weights = own._trainer.denoiser.adapter.weights()
        sizes.append(abs(weights["mid_block.resnets.0.conv1.up"]).sum())
        return look(own, step)

    monkeypatch.setattr(Measurer, "__call__", measure)
    monkeypatch.setattr(judge.Judge, "look", noting)
    finished = rig("ddpm", "judge.rounds=2", "train.ema=0.5").train()
    verdict, whole = (
        judge_later(finished).verdict,
        finished.weights()["mid_block.resnets.0.conv1.up"],
    )
    assert (verdict.strength, verdict.sentence[-13:]) == (0.6, "strength 0.6.")
    assert sizes == pytest.approx([share * whole.abs().sum().item() for share in (0.8, 0.6)])


def test_likeness_counts_from_the_base_model_however_the_run_began(rig):
    options = *JUDGED, "train.learning_rate=0.01"
    first = rig("ddpm", *options).train()
    started = rig("ddpm", *options, f"adapter.start={first.run.adapter('tiny')}", name="b").train()
    rig("ddpm", "train.steps=2", "train.learning_rate=0.01", name="c").train()
    late = rig("ddpm", *options, name="c").train()
    for file in first.run.judging.glob("step-000000-*"):
        for other in (started, late):
            assert (other.run.judging / file.name).read_bytes() == file.read_bytes()
    assert list(read_state(late.run).judgements) == [0, 2, 3, 4]


def test_a_run_that_goes_on_unjudged_is_not_held_to_its_old_verdict(rig, likeness):
    likeness(0, 0.9, 0.5, 0.4, 0.3)
    assert read_state(rig("ddpm", *JUDGED).train().run).best_step == 1
    state = read_state(rig("ddpm", "train.steps=6").train().run)
    assert (state.best_step, state.verdict.verdict) == (6, "unknown")


def test_a_damaged_thumbnail_is_drawn_again(rig):
    judged = rig("ddpm", *JUDGED, "save.every=1").train()
    file = min(judged.run.judging.glob("step-000002-*"))
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    assert list(judge_later(judged).judgements) == [0, 1, 2, 3, 4]
    assert file.read_bytes() == whole


def test_a_step_that_could_not_be_saved_is_not_the_best(rig, monkeypatch, likeness):
    write = checkpoints.write_checkpoint

    def locked(run, metadata, *tensors):
        if metadata.step == 3:
            raise WriteFailed(run.path, PermissionError(13, "It is locked"))
        write(run, metadata, *tensors)

    monkeypatch.setattr(checkpoints, "write_checkpoint", locked)

    def decide(judgements, saved):
        best = max((each for each in judgements if each.step in saved), key=lambda j: j.likeness)
        step = judgements[-1].step
        return events.Verdict(
            step=step, verdict="good", best=best.step, sentence="", action="export"
        )

    monkeypatch.setattr(judge, "decide", decide)
    likeness(0, 0.9, 0.8, 0.95, 0.7)
    run = rig("ddpm", *JUDGED, "save.every=1", "save.keep=1").train()
    assert [event.best for event in run.events("verdict")] == [1, 1, 1, 1]
    assert steps_of(list_checkpoints(run.run)) == [1, 4]
