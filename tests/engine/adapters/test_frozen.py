"""Frozen LoRAs, against a model whose files have them merged in."""

import shutil

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from safetensors.torch import load_file, save_file

from impasto.engine.adapters.layers import FrozenLoraLayer
from impasto.engine.link import Interrupted, RunLink
from impasto.engine.testbench.frozen import FrozenModel
from impasto.engine.training.faithfulness import measure_cosines
from impasto.models.folder import ModelFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.starting.resuming import resumed
from impasto.settings.overrides import BadSetting
from impasto_system.progress import SILENT, Noted
from tests.support.loras import write_lora
from tests.support.rig import DEVICES, assert_near, assert_same, at_step
from tests.support.training import change_weights

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("shared_encodings", "short_validation")]
SMALL = ["data.resolution=64", "noise.mix=fixed"]


def merged(model, folder, *changes, component=None):
    def add(weights):
        for each in changes:
            for name, change in each.items():
                weights[name] += change

    if folder != model:
        shutil.copytree(model, folder)
    change_weights(folder / (component or ModelFolder.open(model).spec.components.denoiser), add)
    return folder


def batch_of(rig):
    return rig.batches().training(1)[0].to(rig.device)


@pytest.mark.parametrize(
    ("family", "method", "plan"),
    [
        ("z-image", "lora", {}),
        ("z-image", "lokr", {"recompute": 1}),
        ("krea2", "lora", {"stream": 1}),
        ("flux1", "lora", {"recompute": 1}),
        ("sd15", "loha", {}),
        ("ideogram4", "lora", {}),
        ("qwen-image21", "lora", {}),
        ("flux3-klein", "lora", {}),
        ("ltx2", "lora", {}),
    ],
)
def test_steps_have_the_merged_models_gradients_and_samples_are_without_it(
    rig, tiny_model, tmp_path, family, method, plan
):
    model, file = tiny_model(family), tmp_path / "helper.safetensors"
    whole = merged(model, tmp_path / "merged", write_lora(model, file))
    # is_base keeps the base's noise levels, which the merged model has too.
    given = [*SMALL, f"train.method={method}", "model.is_base=true"]
    held = rig(family, *given, f"model.training_adapter={file}", **plan).disturb_adapter()
    reference = rig(family, *given, name="merged", model=whole).disturb_adapter()
    plain = rig(family, *given, name="plain", **plan).disturb_adapter()
    batch = batch_of(plain)

    assert_same(held.training.predict(batch.inputs), plain.training.predict(batch.inputs))
    assert_near(held.training.evaluate(batch), reference.training.evaluate(batch))
    ours, right, without = (r.training.warm_up(batch)["gradient"] for r in (held, reference, plain))
    assert_near(ours, right, 1e-3)
    assert (ours - without).norm() > 0.02 * right.norm()
    assert plain.denoiser.frozen is None
    assert not any(isinstance(each, FrozenLoraLayer) for each in plain.denoiser.module.modules())


@pytest.mark.parametrize("products", [False, True])
def test_it_sits_beside_quantized_and_swapped_weights(rig, tiny_model, tmp_path, products):
    model, file = tiny_model("flux1"), tmp_path / "helper.safetensors"
    whole = merged(model, tmp_path / "merged", write_lora(model, file, prefix="transformer"))
    plan = {"weights": "int8", "products": products, "stream": 1}
    held = rig("flux1", *SMALL, f"model.training_adapter={file}", **plan)
    reference = rig("flux1", *SMALL, name="merged", model=whole)
    batch = batch_of(reference)
    assert measure_cosines(held.training, batch, held.plan)[held.plan.mode] > 0.99
    ours, right = (each.training.warm_up(batch)["gradient"] for each in (held, reference))
    assert_near(ours, right, 0.05)


def test_each_kind_is_where_it_belongs_in_a_run_and_on_the_bench(rig, tiny_model, tmp_path):
    model = tiny_model("z-image")
    helper, style, speed = (tmp_path / f"{n}.safetensors" for n in ("helper", "style", "speed"))
    of_helper = write_lora(model, helper, 1, 2, r"^layers")
    of_style = {k: -0.5 * v for k, v in write_lora(model, style, 2, 5, "attention").items()}
    of_speed = write_lora(model, speed, 3, 4, "to_q|feed_forward")
    given = [f"model.training_adapter={helper}", f"model.loras={style}"]
    given += ["model.lora_strengths=-0.5", f"sample.speed_lora={speed}"]
    held = rig("z-image", *SMALL, *given).disturb_adapter()
    in_steps, in_samples = (
        rig("z-image", *SMALL, name=name, model=merged(model, tmp_path / f"{name}-model", *changes))
        for name, changes in (("steps", (of_helper, of_style)), ("samples", (of_style, of_speed)))
    )
    batch = batch_of(held)
    assert_near(held.training.evaluate(batch), in_steps.disturb_adapter().training.evaluate(batch))
    base = in_samples.training.predict(batch.inputs)
    drawn = in_samples.disturb_adapter().training.predict(batch.inputs)
    assert_near(held.training.predict(batch.inputs), drawn)

    checkpoint = find_checkpoint(held.train().run)
    in_samples.training.restore(checkpoint)
    helper.unlink()
    bench = FrozenModel(held.family, held.plan, held.device, SILENT)
    for source, right in ((checkpoint, in_samples.training.predict(batch.inputs)), (None, base)):
        bench.wear(source, 1, SILENT)
        with bench.eval_weights(0):
            assert_near(bench.predict(batch.inputs), right)


def test_a_run_exports_only_what_it_learned_and_resumes_only_with_its_adapter(
    rig, tiny_model, tmp_path
):
    model, file = tiny_model("z-image"), tmp_path / "helper.safetensors"
    whole = merged(model, tmp_path / "merged-model", write_lora(model, file))
    held = rig("z-image", *SMALL, f"model.training_adapter={file}")
    with pytest.raises(Interrupted):
        held.train(at_step(2, "pause"))

    other = shutil.copy(file, tmp_path / "other.safetensors")
    for value in (str(other), "none"):
        with pytest.raises(BadSetting, match="training_adapter cannot change"):
            resumed(held.run, {"model": {"training_adapter": value}}, SILENT)
    write_lora(model, file, seed=5)
    for go_on in (lambda: resumed(held.run, {}, SILENT), held.train):
        with pytest.raises(BadSetting, match="training_adapter holds other weights"):
            go_on()
    shutil.copy(other, file)
    assert resumed(held.run, {}, SILENT).settings == held.settings

    files = []
    for each in (held, rig("z-image", *SMALL, name="merged", model=whole)):
        path = each.run.path / "out.safetensors"
        export_checkpoint(find_checkpoint(each.train().run), each.settings, path)
        files.append(load_file(path))
        assert b"helper" not in path.read_bytes()
    assert files[0].keys() == files[1].keys()
    ours, right = (torch.cat([each[k].float().flatten() for k in files[0]]) for each in files)
    assert_near(ours, right, 0.01)


def test_a_distilled_model_is_sampled_as_its_publisher_does(rig, tiny_model, tmp_path):
    file = tmp_path / "helper.safetensors"
    write_lora(tiny_model("z-image"), file, layers="to_q")
    turbo = rig("z-image", *SMALL, f"model.training_adapter={file}")
    stock = FlowMatchEulerDiscreteScheduler(shift=3.0)
    stock.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    ours = turbo.family.process.scheduler(4, turbo.family.latent_shape(64, 64))
    assert_near(ours.sigmas, stock.sigmas)
    sampler, _ = turbo.sampler("a fox", RunLink(turbo.run))
    rows, predict = [], turbo.training.predict
    turbo.training.predict = lambda inputs: rows.append(len(inputs["noisy"])) or predict(inputs)
    sampler.pixels("a fox", 0)
    assert rows == [1, 1]


def test_each_expert_has_its_own_file_of_a_pair(rig, tiny_model, tmp_path):
    family = "wan/t2v-a14b"
    model, whole = tiny_model(family), shutil.copytree(tiny_model(family), tmp_path / "merged")
    high, low = (tmp_path / f"style_{name}_noise.safetensors" for name in ("high", "low"))
    merged(whole, whole, write_lora(model, high, 1, 2, "attn1"), component="transformer")
    merged(whole, whole, write_lora(model, low, 2, 5, "to_q|ffn"), component="transformer_2")
    held = rig(family, *SMALL, f"model.loras={high}")
    reference = rig(family, *SMALL, name="reference", model=whole)
    batch = batch_of(held)
    for expert in (1, 0):
        for each in (held, reference):
            each.training.use_expert(expert)
        assert_near(held.training.predict(batch.inputs), reference.training.predict(batch.inputs))


def test_a_dora_trains_beside_a_speed_lora_and_text_layers_are_reported(rig, tiny_model, tmp_path):
    file, noted = tmp_path / "lightning_4step.safetensors", Noted()
    write_lora(tiny_model("sd15"), file, layers="attn1", prefix="unet")
    text = "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_{}.weight"
    save_file(load_file(file) | {text.format(k): torch.ones(2, 2) for k in ("up", "down")}, file)
    held = rig("sd15", *SMALL, "train.method=dora", f"sample.speed_lora={file}")
    plain = rig("sd15", *SMALL, "train.method=dora", name="plain")
    batch = batch_of(plain)
    assert_same(held.training.warm_up(batch), plain.training.warm_up(batch))
    assert held.family.process.scheduler(4, None).timesteps[0] == 999
    FrozenModel(held.family, held.plan, held.device, noted)
    assert "without 1 of its layers" in noted.notices[0]


@pytest.mark.parametrize(
    ("model", "published", "own"),
    [
        ("z-image", "diffusion_model.layers.0.attention.to_k", "layers.0.attention.to_k"),
        ("z-image", "diffusion_model.layers.1.adaLN_modulation.0", "layers.1.adaLN_modulation.0"),
        ("krea2", "diffusion_model.blocks.0.attn.wk", "transformer_blocks.0.attn.to_k"),
        ("krea2", "diffusion_model.blocks.1.mlp.down", "transformer_blocks.1.ff.down"),
    ],
)
def test_ai_toolkits_layer_names_are_found(rig, tiny_model, tmp_path, model, published, own):
    write_lora(tiny_model(model), file := tmp_path / "helper.safetensors", layers=f"^{own}$")
    save_file({f"{published}.{k[-13:]}": v for k, v in load_file(file).items()}, file)
    module = rig(model, *SMALL, f"model.training_adapter={file}").denoiser.module
    assert [n for n, each in module.named_modules() if type(each) is FrozenLoraLayer] == [own]


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("plan", [{}, {"weights": "int8", "products": True, "stream": 1}])
def test_graphs_of_one_shape_keep_steps_and_samples_apart(rig, tiny_model, tmp_path, device, plan):
    file = tmp_path / "helper.safetensors"
    write_lora(tiny_model("flux1"), file)
    given = [*SMALL, f"model.training_adapter={file}"]
    plan = {"device": device, "precision": "bf16", **plan}
    captured = rig("flux1", *given, graph=True, **plan).disturb_adapter().training
    eager = rig("flux1", *given, name="eager", **plan).disturb_adapter().training
    plain = rig("flux1", *SMALL, name="plain", **plan).disturb_adapter()
    batch = batch_of(plain)
    without = plain.training.predict(batch.inputs)
    loss, gradient = eager.evaluate(batch), eager.warm_up(batch)["gradient"]
    # Each is run eagerly, then captured, then replayed after the others have been.
    for _ in range(3):
        assert_near(captured.evaluate(batch), loss, 1e-3)
        assert_near(captured.predict(batch.inputs), without, 1e-3)
        assert_near(captured.warm_up(batch)["gradient"], gradient, 0.02)
    assert captured.uses_graphs
    assert abs(plain.training.evaluate(batch) - loss) > 2e-3 * loss
