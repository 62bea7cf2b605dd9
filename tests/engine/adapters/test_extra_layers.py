"""Convolutions and the other further layers: their sizes, and their files in other programs."""

import math

import pytest
import torch
from safetensors.numpy import load_file, save_file

from impasto.adapters.convert import convert_adapter
from impasto.adapters.layer_names import expand_patterns
from impasto.adapters.matching import diffusers_layers
from impasto.adapters.merge import merge_adapter, weight_change
from impasto.adapters.reading import read_adapter
from impasto.adapters.shapes import ADAPTER_METHODS, by_layer
from impasto.adapters.targets import extra_weights, is_convolution
from impasto.adapters.writing import kohya_name
from impasto.engine.adapters.adapter import adapter_weight_count
from impasto.engine.adapters.applied import factors_of_checkpoint
from impasto.engine.families import family_for
from impasto.engine.jobs import _metadata
from impasto.engine.loading.loader import empty_model, load
from impasto.models.lookup import describe_model
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_specs
from impasto.planning.adapter_start import start_settings
from impasto.planning.forecast import describe_workload
from impasto.planning.resolve import resolve_recipe
from impasto.runs.checkpoints import write_checkpoint
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.settings.overrides import BadSetting, build_settings
from impasto.settings.schema import ModelSettings
from tests.support.comfy import patched
from tests.support.rig import assert_near
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

OFFERING = [name for name, spec in family_specs().items() if extra_weights(spec)]
CONVOLUTION = "up_blocks.0.resnets.0.conv1"


def exported(rig):
    """Export the rig's adapter, disturbed. Return each layer's change, and the file."""
    adapter, path = rig.disturb_adapter().denoiser.adapter, rig.run.adapter("tiny")
    metadata = _metadata(rig.denoiser, rig.data, rig.plan, {})
    write_checkpoint(rig.run, metadata, *rig.training.snapshot())
    export_checkpoint(find_checkpoint(rig.run), rig.settings, path)
    return changes_of(adapter), path


def changes_of(adapter):
    layers = by_layer(adapter.weights()).items()
    return {name: adapter.scales[name] * torch.tensor(weight_change(f)) for name, f in layers}


def assert_changes(layers, changes, scale=1):
    assert layers.keys() == changes.keys()
    for name, factors in layers.items():
        assert_near(scale * torch.tensor(weight_change(factors)), changes[name], 2e-3)


@pytest.mark.parametrize(("name", "most"), [("sd15", 1.3), ("sdxl", 1.3), ("ddpm", 1.5)])
def test_conv_rank_reaches_every_wide_kernel_and_the_planner_counts_it(name, most, tmp_path):
    source = family_specs()[name].models[0].name
    spec, settings = resolve_recipe({"model": {"source": source}, "adapter": {"conv_rank": 64}})
    model = write_random_model(spec, "full", tmp_path)
    module = empty_model(model, "unet")
    wide = {n for n, m in module.named_modules() if math.prod(getattr(m, "kernel_size", ())) > 1}
    assert {n for n, _ in module.named_modules() if is_convolution(n)} == wide
    targets = family_for(model, settings).adapter_targets(module)
    assert wide - {*targets} == {"conv_in", "conv_out"}
    count = adapter_weight_count(module, targets, settings) / 1e6
    assert count <= describe_workload(spec, settings).adapter_weights <= most * count


@pytest.mark.usefixtures("shared_encodings")
@pytest.mark.parametrize("name", OFFERING)
def test_further_layers_learn_and_diffusers_applies_their_file(rig, name):
    kinds = [*extra_weights(family_specs()[name])]
    own = ["adapter.conv_rank=2", "adapter.conv_alpha=1"] * ("convolution" in kinds)
    rig = rig(name, f"adapter.extra_layers={kinds}", *own, "save.dtype=fp32", recompute=1)
    (changes, _), adapter = exported(rig), rig.denoiser.adapter
    usual = family_for(rig.model, build_settings({})).adapter_targets(rig.family.meta_denoiser)
    patterns = [each for kind in kinds for each in rig.model.spec.foreign.kinds[kind]]
    assert changes.keys() - usual <= {*expand_patterns(patterns, rig.model.spec)}
    gradients = adapter.split(rig.loss_and_gradient(*rig.batches().training(1))[1])
    assert {gradients[f"{layer}.up"].any().item() for layer in changes.keys() - usual} == {True}
    (stock,) = stock_for(rig).load_adapter().values()
    for layer, change in changes.items():
        assert_near(stock.get_submodule(layer).get_delta_weight("ours").flatten(1), change)


@pytest.mark.parametrize(
    ("method", "conv_rank"),
    [*((method, 2) for method in ADAPTER_METHODS), ("lora", 8), ("lokr", 99)],
)
def test_a_locon_is_the_same_in_comfyui_on_the_bench_converted_and_as_a_start(
    rig, method, conv_rank, tmp_path
):
    sizes = "adapter.rank=3", "adapter.alpha=2", f"adapter.conv_rank={conv_rank}"
    first = rig("sdxl", f"train.method={method}", *sizes, "adapter.conv_alpha=5", "save.dtype=fp32")
    (changes, path), spec = exported(first), first.model.spec
    assert first.denoiser.adapter.scales[CONVOLUTION] == 5 / conv_rank

    layer, name = first.denoiser.module.get_submodule(CONVOLUTION), first.family.export_name
    weight = patched(layer.base.weight.numpy(), load_file(path), kohya_name(name(CONVOLUTION)))
    x = torch.randn(1, weight.shape[1], 4, 4)
    change = torch.tensor(weight).float() - layer.base.weight
    assert_near(layer.product(x, change), layer(x) - layer.base(x), 1e-3)

    on_bench = factors_of_checkpoint(find_checkpoint(first.run), "")
    assert_changes(on_bench.layers, changes, on_bench.scale)
    convert_adapter(path, converted := tmp_path / "converted.safetensors", None, False)
    assert_changes(diffusers_layers(read_adapter(converted), spec), changes)

    given = build_settings({"adapter": {"start": path}})
    implied = start_settings(given, spec)["adapter"]
    assert [implied[key] for key in ("rank", "alpha", "conv_alpha")] == [3, 2, 5]
    started = rig("sdxl", f"adapter.start={path}", "adapter.alpha=2", "adapter.rank=3", name="b")
    assert_changes(
        by_layer(started.denoiser.adapter.weights()),
        {
            layer: change / started.denoiser.adapter.scales[layer]
            for layer, change in changes.items()
        },
    )


@pytest.mark.usefixtures("shared_encodings")
@pytest.mark.parametrize("method", ["lora", "dora"])
def test_a_merged_locon_predicts_as_the_adapter_does(rig, method, tmp_path):
    sizes = "adapter.conv_rank=2", "adapter.conv_alpha=5", "save.dtype=fp32"
    rig = rig("sd15", f"train.method={method}", *sizes)
    (_, path), merged = exported(rig), tmp_path / "merged.safetensors"
    assert not merge_adapter(path, str(rig.model.path), merged, 1, overwrite=False).left_out
    module = load(describe_model(str(merged), ModelSettings()), "unet", rig.device, rig.dtype)
    inputs = rig.batches().training(1)[0].inputs
    assert_near(rig.family.predict(module, inputs), rig.denoiser.predict(inputs), 1e-3)


def test_a_start_file_with_no_metadata_gives_its_ranks_unless_its_convolutions_are_excluded(rig):
    first = rig("sd15", "adapter.conv_rank=8")
    _, path = exported(first)
    save_file(load_file(path), path)

    def implied(**adapter):
        given = build_settings({"adapter": {"start": path} | adapter})
        chosen = build_settings(start_settings(given, first.model.spec)).adapter
        return chosen.rank, chosen.conv_rank, chosen.extra_layers

    assert implied() == (4, 8, ("convolution",))
    assert implied(exclude=["resnets|samplers"]) == (8, None, ())
    with pytest.raises(BadSetting, match=r"adapter\.conv_rank is 4, but \S+ has 8"):
        implied(conv_rank=4)
