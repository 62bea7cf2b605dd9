"""Full fine-tuning, against plain autograd and torch's own optimizer."""

import gc
import json
import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from impasto.engine.device.block_swap import home_of
from impasto.engine.link import Interrupted
from impasto.engine.loading.loader import load
from impasto.engine.optimizers.rounding import stochastic_round
from impasto.engine.training.full import FullTrainer
from impasto.models.folder import INDEX, ModelFolder
from impasto.models.lookup import describe_model
from impasto.models.tensors import read_header
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support.model_files import go_offline, write_comfyui
from tests.support.pictures import put
from tests.support.rig import DEVICES, assert_near, assert_same, at_step
from tests.support.stock import stock_for

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

FULL = ["train.method=full", "train.learning_rate=0.001"]
TEXT = ["train.text_learning_rate=0.0002"]


def flat(weights):
    return torch.cat([weights[name].detach().cpu().float().flatten() for name in sorted(weights)])


def saved(rig):
    return load_file(find_checkpoint(rig.run).path)


def current(rig):
    return flat({name: home_of(w) for name, w in rig.denoiser.module.named_parameters()})


@pytest.mark.parametrize("accumulation", [1, 2])
def test_updates_inside_the_backward_pass_equal_those_after_it(rig, accumulation):
    options = ["train.optimizer=adamw", "train.clip_norm=0", f"train.accumulation={accumulation}"]
    rig = rig("flux1", *FULL, *options, stream=0.5, recompute=1, offload=True)
    plain = load(rig.model, "transformer", rig.device, rig.dtype).requires_grad_()
    start, batches = flat(dict(plain.named_parameters())), rig.batches()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-3)
    rig.training.warm_up(batches.training(9)[0])
    for step in (1, 2, 3):
        result, expected = rig.training(batches.training(step), 1e-3).read(), 0
        for batch in batches.training(step):
            errors = (rig.family.predict(plain, batch.inputs) - batch.target).square()
            expected += errors.flatten(1).mean(1) @ batch.weight
        expected.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()
        assert (result.loss, result.gradient_norm) == pytest.approx(
            (expected.item(), norm.item()), rel=1e-4
        )
    assert_near(current(rig) - start, flat(dict(plain.named_parameters())) - start, 1e-2)
    assert all(weight.grad is None for weight in rig.denoiser.module.parameters())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_streaming_and_resuming_change_nothing(rig, device, precision):
    plan = {"device": device, "precision": precision}
    resident = rig("flux1", *FULL, name="resident", **plan).train()
    plan |= {"stream": 1, "offload": True, "graph": device == "cuda"}
    streamed = rig("flux1", *FULL, "sample.every=4", **plan)
    with pytest.raises(Interrupted):
        streamed.train(at_step(2, "pause"))
    streamed.train()
    start = flat(load(resident.model, "transformer", resident.device, resident.dtype).state_dict())
    share = {"cpu": 0, "cuda": 0.3 if precision == "bf16" else 0.02}[device]
    assert_near(flat(saved(streamed)) - start, flat(saved(resident)) - start, share)
    assert "capture failed" not in streamed.notices()


@pytest.mark.parametrize(
    ("family", "from_files"), [("sd15", False), ("sdxl", True), ("krea2", True), ("anima", False)]
)
def test_the_exports_hold_the_trained_model(
    rig, tiny_model, tmp_path, monkeypatch, family, from_files
):
    go_offline(monkeypatch, tmp_path / "hub")
    file, base = write_comfyui(tiny_model(family), tmp_path), ModelFolder.open(tiny_model(family))
    options = [f"model.source={file}"] * from_files + ["model.prediction=v"] * (family == "sdxl")
    rig = rig(family, *FULL, "train.steps=2", *options).train()
    names = [name for name in base.spec.components.names() if base.has_weights(name)]
    expected = {name: load(base, name, rig.device, rig.dtype).state_dict() for name in names}
    assert (flat(saved(rig)) != flat(expected[names[0]])).float().mean() > 0.8
    expected[names[0]] = saved(rig)

    folder = rig.run.path / "tiny-diffusers"
    rig.model = ModelFolder.open(folder)
    pipeline = stock_for(rig).pipeline()
    assert_same({name: getattr(pipeline, name).state_dict() for name in names}, expected)
    # Beside the model that it came from, where its other parts are.
    exported = describe_model(
        str(rig.run.adapter("tiny").rename(file.with_stem("tuned"))), ModelSettings()
    )
    assert_same({n: load(exported, n, rig.device, rig.dtype).state_dict() for n in names}, expected)
    if family == "sdxl":
        assert "v_pred" in load_file(exported.checkpoint)
        assert pipeline.scheduler.config.prediction_type == "v_prediction"


@pytest.mark.parametrize(("family", "from_file"), [("sd15", False), ("sdxl", True)])
def test_text_encoders_train_at_their_own_rate_and_both_exports_hold_them(
    rig, tiny_model, tmp_path, monkeypatch, family, from_file
):
    go_offline(monkeypatch, tmp_path / "hub")
    file, base = write_comfyui(tiny_model(family), tmp_path), ModelFolder.open(tiny_model(family))
    options = [*TEXT, "train.optimizer=lion", "train.weight_decay=0", "train.warmup_steps=0"]
    options += [f"model.source={file}"] * from_file
    rig = rig(family, *FULL, *options, "train.steps=1").train()
    rig.training.restore(find_checkpoint(rig.run))
    modules = {"unet": rig.denoiser.module, **rig.denoiser.text_encoders}
    expected = {name: module.state_dict() for name, module in modules.items()}
    assert len(expected) == len(base.spec.components.trainable_text) + 1
    for name, weights in expected.items():
        # Lion moves each weight by its rate.
        moved = flat(weights) - flat(load(base, name, rig.device, rig.dtype).state_dict())
        assert moved.abs().max() == pytest.approx(1e-3 if name == "unet" else 2e-4, rel=1e-2)

    rig.model = ModelFolder.open(rig.run.path / "tiny-diffusers")
    pipeline = stock_for(rig).pipeline()
    assert_same({name: getattr(pipeline, name).state_dict() for name in expected}, expected)
    exported = describe_model(str(rig.run.adapter("tiny")), ModelSettings())
    loaded = {name: load(exported, name, rig.device, rig.dtype).state_dict() for name in expected}
    assert_same(loaded, expected)
    assert read_header(find_checkpoint(rig.run).path).metadata["impasto_format"] == "3"


@pytest.mark.parametrize("device", DEVICES)
def test_some_layers_and_the_text_encoder_resume_exactly_and_the_rest_stay(rig, device):
    options = [*FULL, *TEXT, "adapter.include=attn2", r"adapter.exclude=to_q$", "train.steps=3"]
    plan = {"device": device, "stream": 0.5, "graph": device == "cuda"}
    whole, broken = (rig("sd15", *options, name=name, **plan) for name in ("whole", "broken"))
    with pytest.raises(Interrupted):
        broken.train(at_step(1, "pause"))
    weights, resumed = saved(whole.train()), saved(broken.train())
    if device == "cpu":
        assert_same(resumed, weights)
    assert "capture failed" not in whole.notices()
    start = load(whole.model, "unet", torch.device("cpu"), whole.dtype).state_dict()
    moved = {name for name, weight in start.items() if not torch.equal(weight, resumed[name])}
    assert moved == {name for name in start if "attn2" in name and "to_q" not in name}


@pytest.mark.parametrize(
    ("family", "layers", "precision"),
    # The text's half of Qwen-Image's last block comes last, and gets no gradient.
    [("ddpm", "mid_block", "fp32"), ("qwen-image", "mlp", "bf16")],
)
def test_an_export_is_not_taken_for_another_steps_when_few_layers_train(
    rig, family, layers, precision
):
    options = f"adapter.include={layers}", "train.steps=2", "save.every=1", "save.keep=2"
    rig = rig(family, *FULL, *options, "data.resolution=32", precision=precision).train()
    earlier = list_checkpoints(rig.run)[-2]
    with pytest.raises(Refused, match="already exists"):
        export_checkpoint(earlier, rig.settings, rig.run.adapter("tiny"))


@pytest.mark.usefixtures("shared_encodings")
def test_a_choice_of_layers_that_never_run_is_refused(rig):
    subject = rig("ltx2", *FULL, "adapter.include=audio", "data.resolution=64")
    with pytest.raises(BadSetting, match="None of the chosen layers") as refusal:
        subject.training(subject.batches().training(1), 0.001)
    assert refusal.value.key == "adapter.include"


def test_a_name_in_the_models_index_does_not_lead_the_export_astray(rig, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("sd15"), tmp_path / "models" / "model")
    put(tmp_path / "private" / "token.json", b"{}")
    put(model.parent / "beside" / "config.json", b"{}")
    index = json.loads((model / INDEX).read_bytes())
    index |= dict.fromkeys(["../beside", "vae/../../../private"], ("transformers", "AProcessor"))
    (model / INDEX).write_text(json.dumps(index))
    run = rig("sd15", *FULL, "train.steps=1", model=model, name="runs/run").train().run
    assert (run.path / "tiny-diffusers" / INDEX).exists()
    assert not {"beside", "private"} & {path.name for path in run.path.parent.rglob("*")}


def test_a_gradient_that_is_not_finite_moves_nothing(rig):
    rig = rig("ddpm", *FULL)
    start, (batch,) = current(rig), rig.batches().training(1)
    assert rig.training([replace(batch, target=batch.target * torch.inf)], 1e-3).read().skipped
    assert_same(current(rig), start)
    assert not rig.training([batch], 1e-3).read().skipped
    assert current(rig).isfinite().all()


def test_a_step_that_fails_halfway_is_not_saved(rig, monkeypatch):
    rig, move = rig("ddpm", *FULL, "save.every=2"), FullTrainer._move

    def fail_in_step_four(training, name, *arguments):
        if training._updates == 3 and name == "conv_in.weight":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return move(training, name, *arguments)

    monkeypatch.setattr(FullTrainer, "_move", fail_in_step_four)
    with pytest.raises(torch.OutOfMemoryError):
        rig.train()
    assert [each.step for each in list_checkpoints(rig.run)] == [2]


def test_the_model_is_freed_for_a_leaner_plan(rig):
    rig = rig("flux1", *FULL, stream=1)
    rig.training(rig.batches().training(1), 1e-3)
    weights = [weakref.ref(weight) for weight in rig.denoiser.module.parameters()]
    del rig.training
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_rounding_keeps_steps_that_are_far_below_the_precision():
    start = torch.tensor([1.0, -3.0, 0.0]).repeat(40, 50)
    weight, change = start.bfloat16(), start * 1e-4
    for count in range(500):
        weight.copy_(stochastic_round(weight + change, torch.tensor(count), salt=7))
    assert torch.equal((start + change).bfloat16(), start.bfloat16())
    moved = (weight - start).view(-1, 3)
    assert moved.mean(0).tolist() == pytest.approx([0.05, -0.15, 0], rel=0.05)
    assert moved[:, 0].std() > 0.01
    assert torch.equal(stochastic_round(start.clone(), torch.tensor(1), salt=7), start)
