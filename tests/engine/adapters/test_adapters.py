"""DoRA, LoHa and LoKr against peft, their exports against ComfyUI's formulas, and the filters."""

import functools
import re

import peft
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

from impasto.adapters.layer_names import adapted_layers
from impasto.adapters.shapes import ADAPTER_METHODS, size_relative_to_lora
from impasto.adapters.targets import chosen_layers
from impasto.adapters.writing import LOHA_KEYS, LOKR_KEYS, layer_tensors
from impasto.engine.adapters.adapter import Adapter, Part, adapter_weight_count, build_adapter
from impasto.engine.device.block_swap import one_pass
from impasto.engine.families import family_for
from impasto.engine.link import Interrupted
from impasto.engine.loading.loader import empty_model
from impasto.engine.loading.placement import Placement, fill
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec, family_specs, variants_of
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto.settings.resolved import ResolvedAdapter
from tests.support.adapted import disturbed, gradient_of
from tests.support.comfy import patched
from tests.support.rig import assert_near, assert_same, at_step
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

NEW_METHODS = ["dora", "loha", "lokr"]
LAYERS = ["0", "1", "3", "4"]


def network():
    """At rank 2, LoKr factors the first convolution and linear layer, and has the others whole."""
    torch.manual_seed(0)
    layers = nn.Conv2d(36, 16, 3, 2, 1), nn.Conv2d(16, 12, 3, 1, 1), nn.Flatten(2)
    module = nn.Sequential(*layers, nn.Linear(16, 100), nn.Linear(100, 4, bias=False))
    return module.requires_grad_(False), torch.randn(2, 36, 8, 8)


def adapt(module, method, layers=LAYERS, factor=None):
    return disturbed(
        Adapter(module, layers, ResolvedAdapter(rank=2, alpha=3, factor=factor), method, 0, {})
    )


def settings_with(*assignments):
    return build_settings({"adapter": {"rank": 16, "alpha": 8}}, parse_assignments(assignments))


@pytest.mark.parametrize(("method", "factor"), [("loha", None), ("lokr", None), ("lokr", 5)])
def test_output_and_gradients_equal_pefts(method, factor):
    (ours, x), (stock, _) = network(), network()
    adapter = adapt(ours, method, factor=factor)
    config = peft.LoHaConfig
    if method == "lokr":
        config = functools.partial(peft.LoKrConfig, decompose_factor=factor or -1)
    # peft factors a layer even where that makes it larger.
    ranks = {name[0]: 99 for name in adapter.shapes if name.endswith("whole")}
    alphas = {layer: rank * 3 / 2 for layer, rank in ranks.items()}
    config = config(r=2, alpha=3, target_modules=LAYERS, rank_pattern=ranks, alpha_pattern=alphas)
    peft.inject_adapter_in_model(config, stock)
    keys, twins = LOHA_KEYS if method == "loha" else LOKR_KEYS, {}
    for name, value in adapter.split(adapter.master).items():
        twins[name] = stock.get_parameter(f"{name[0]}.{keys[name[2:]]}.default")
        twins[name].data.copy_(value.view(twins[name].shape))
    stock(x).square().mean().backward()

    assert_near(ours(x), stock(x))
    for name, part in adapter.split(gradient_of(adapter, ours(x))).items():
        assert_near(part.flatten(), twins[name].grad.flatten())


@pytest.mark.parametrize("kernel", [None, 1, 3])
def test_dora_equals_pefts_on_the_transposed_weight(kernel):
    """peft's rows are then our columns, with a kernel's taps counted among the outputs."""
    torch.manual_seed(0)
    base = nn.Conv2d(6, 10, kernel) if kernel else nn.Linear(6, 10)
    x, taps = torch.randn(2, 6, 6, 6), (kernel or 1) ** 2
    ours = nn.Sequential(base.requires_grad_(False))
    adapter = adapt(ours, "dora", ["0"])
    stock = nn.Sequential(nn.Linear(10 * taps, 6, bias=False))
    stock[0].weight.data.copy_(base.weight.transpose(0, 1).flatten(1))
    config = peft.LoraConfig(r=2 * taps, lora_alpha=3 * taps, target_modules=["0"], use_dora=True)
    peft.inject_adapter_in_model(config, stock)

    leaves = {name: v.clone().requires_grad_() for name, v in adapter.split(adapter.master).items()}
    up = leaves["0.up"].flatten(1).T.contiguous()
    twins = {
        "0.lora_A.default.weight": torch.kron(up, torch.eye(taps)),
        "0.lora_B.default.weight": leaves["0.down"].transpose(0, 1).flatten(1),
        "0.lora_magnitude_vector.default.weight": leaves["0.magnitude"].flatten(),
    }
    weight = torch.func.functional_call(stock, twins, torch.eye(10 * taps))
    weight = weight.view(10, taps, 6).transpose(1, 2).reshape(base.weight.shape)
    expected = torch.func.functional_call(base, {"weight": weight}, x)
    expected.square().mean().backward()

    assert_near(ours(x), expected)
    for name, part in adapter.split(gradient_of(adapter, ours(x))).items():
        assert_near(part, leaves[name].grad)


@pytest.mark.parametrize("form", ["kohya", "folded"])
@pytest.mark.parametrize("method", ADAPTER_METHODS)
def test_comfyui_gives_the_trained_layers(method, form):
    (ours, x), (merged, _) = network(), network()
    weights = adapt(ours, method).weights()
    for layer in LAYERS:
        factors = {name[2:]: value for name, value in weights.items() if name[0] == layer}
        tensors = layer_tensors(f"unet.{layer}", factors, 2, 3, form)
        prefix = f"lora_unet_{layer}" if form == "kohya" else f"unet.{layer}"
        weight = merged.get_submodule(layer).weight
        weight.copy_(torch.tensor(patched(weight.numpy(), tensors, prefix)))
    frozen = network()[0](x)
    assert_near(merged(x) - frozen, ours(x) - frozen)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("method", ADAPTER_METHODS)
def test_a_new_or_switched_off_adapter_changes_nothing(method, dtype):
    module, x = (each.to(dtype) for each in network())
    frozen = module(x)
    adapter = Adapter(module, LAYERS, ResolvedAdapter(rank=2, alpha=3), method, 0, {})
    assert_same(module(x), frozen)
    assert gradient_of(adapter, module(x)).any()
    disturbed(adapter)
    with torch.no_grad(), adapter.switched_off():
        assert_same(module(x), frozen)
    assert not torch.equal(module(x), frozen)


def blocks(weights, stream, dtype=torch.float32):
    with torch.device("meta"):
        module = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(4)))
    generator = torch.Generator().manual_seed(0)
    placement = Placement(find_blocks=list, weights=weights, stream=stream)

    def source(name, shape):
        return (torch.randn(shape, generator=generator) / 8).to(dtype)

    fill(module, source, torch.device("cpu"), dtype, placement)
    x = torch.randn(3, 5, 128, generator=generator).to(dtype)
    return module, [f"{index}.0" for index in range(4)], x


@pytest.mark.parametrize("weights", ["full", "int8", "nf4"])
@pytest.mark.parametrize("method", NEW_METHODS)
def test_quantized_and_streamed_layers_act_as_plain_ones_of_their_weight(method, weights):
    (plain, layers, x), (small, _, _) = blocks("full", 0), blocks(weights, 0)
    for layer in layers:
        twin = small.get_submodule(layer)
        plain.get_submodule(layer).weight.copy_((twin(torch.eye(128)) - twin.bias).T)
    expected = gradient_of(adapt(plain, method, layers), plain(x))
    streamed = blocks(weights, 1)[0]
    adapter = adapt(streamed, method, layers)
    with one_pass(streamed):
        assert_near(gradient_of(adapter, streamed(x)), expected)


@pytest.mark.parametrize("method", NEW_METHODS)
def test_no_weight_of_full_size_is_kept_for_the_backward_pass(method):
    (module, layers, x), kept = blocks("nf4", 0, torch.bfloat16), []
    adapt(module, method, layers)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        module(x)
    assert 0 < max(tensor.numel() for tensor in kept) < 128 * 128


@pytest.mark.parametrize("method", NEW_METHODS)
def test_it_neither_draws_nor_waits_for_a_value(method):
    """A graph could capture neither. Reading a value raises on the meta device."""
    module, x = network()
    module[3] = QuantizedLinear(module[3].weight.data, module[3].bias, "int8", products=False)
    adapter = adapt(module, method)
    random_state = torch.get_rng_state()
    assert gradient_of(adapter, module(x)).any()
    assert_same(torch.get_rng_state(), random_state)
    module.to("meta")(x.to("meta")).sum().backward()


def test_one_buffer_serves_several_models_each_in_its_own_type_and_rate():
    denoiser = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4).bfloat16()).requires_grad_(False)
    encoder = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
    others = {"te": Part(encoder, ["0", "1"], 0.5)}
    adapter = disturbed(build_adapter(denoiser, ["1"], settings_with(), others))
    output = denoiser[1](encoder[0](torch.ones(2, 4)).bfloat16())
    reached = {n for n, g in adapter.split(gradient_of(adapter, output)).items() if g.any()}
    assert reached == {"1.down", "1.up", "te.0.down", "te.0.up"}
    assert (adapter.rate_factors["1.up"], adapter.rate_factors["te.1.up"]) == (1, 0.5)


@pytest.mark.parametrize("method", NEW_METHODS)
def test_a_run_resumes_exactly_and_exports_what_it_trained(rig, method):
    choices = f"train.method={method}", "train.steps=3", "save.dtype=fp32", "adapter.rank=2"
    whole = rig("flux1", *choices, name="whole").train()
    with pytest.raises(Interrupted):
        rig("flux1", *choices).train(at_step(1, "pause"))
    resumed = rig("flux1", *choices).train()
    assert len(resumed.events("training")) == 2
    assert_same(resumed.weights(), whole.weights())

    module, adapter = whole.denoiser.module, whole.denoiser.adapter
    adapter.load({name: value.numpy() for name, value in whole.weights().items()})
    tensors, layer = load_file(whole.run.adapter("tiny")), module.get_submodule(adapter.layers[0])
    frozen = layer.base.weight
    change = torch.tensor(patched(frozen.numpy(), tensors, f"transformer.{adapter.layers[0]}"))
    x = torch.eye(frozen.shape[1])
    assert_near((change - frozen).T, layer(x) - layer.base(x), 1e-3)


@pytest.mark.parametrize(
    "name", [name for name, spec in family_specs().items() if "lokr" in spec.export.diffusers_loads]
)
def test_diffusers_reproduces_a_lokr_where_the_export_says_so(rig, name):
    choices = "train.method=lokr", "adapter.factor=4", "adapter.rank=2", "train.steps=1"
    rig = rig(name, *choices, "save.dtype=fp32").train()
    module, adapter = rig.denoiser.module, rig.denoiser.adapter
    adapter.load({name: value.numpy() for name, value in rig.weights().items()})
    (stock,) = stock_for(rig).load_adapter().values()
    for path in adapter.layers:
        layer = module.get_submodule(path)
        x = torch.eye(layer.base.in_features)
        change = stock.get_submodule(path).get_delta_weight("ours")
        torch.testing.assert_close(change.T, layer(x) - layer.base(x), rtol=1e-3, atol=2e-7)
    assert stock.get_submodule(adapter.layers[0]).get_delta_weight("ours").abs().max() > 1e-5


def layout(name, size, folder):
    model = write_random_model(family_spec(name), size, folder)
    module = empty_model(model, model.spec.components.denoiser)
    return module, family_for(model, settings_with()).adapter_targets(module)


@pytest.mark.parametrize("name", [name for name in family_specs() if name != "ddpm"])
def test_the_presets_share_out_every_familys_layers(name, tmp_path):
    _, targets = layout(name, "tiny", tmp_path)
    attention, feed_forward = (
        set(chosen_layers(targets, settings_with(f"adapter.layers={preset}").adapter))
        for preset in ("attention", "feed_forward")
    )
    assert {layer for layer in targets if layer.endswith(("to_q", "to_out.0"))} <= attention
    assert all(layer.startswith("single_") for layer in attention & feed_forward)
    # A UNet has projections around its transformer blocks.
    rest = set(targets) - attention - feed_forward
    assert all(".attentions." in layer and ".proj_" in layer for layer in rest)


@pytest.mark.parametrize("name", [name for name in family_specs() if name != "ddpm"])
def test_the_layers_that_are_listed_without_torch_are_those_that_the_engine_adapts(name, tmp_path):
    listed, real = set(), set()
    for spec in variants_of(name):
        module, targets = layout(spec.full_name, "tiny", tmp_path / (spec.variant or "base"))
        assert set(adapted_layers(spec, module.config)) >= set(targets)
        listed |= {re.sub(r"\.\d+", "", layer) for layer in adapted_layers(spec, module.config)}
        real |= {re.sub(r"\.\d+", "", layer) for layer in targets}
    assert listed == real


def test_the_planners_scale_bounds_each_methods_size(tmp_path):
    module, targets = layout("sd15", "full", tmp_path)
    lora = adapter_weight_count(module, targets, settings_with())
    for choices in (["dora"], ["loha"], ["lokr"], ["lokr", "adapter.factor=4"]):
        settings = settings_with(f"train.method={choices[0]}", *choices[1:])
        share = adapter_weight_count(module, targets, settings) / lora
        assert share <= size_relative_to_lora(settings, 16) <= share + 0.3


def test_filters_choose_layers_and_one_that_leaves_nothing_is_refused(tmp_path):
    module, targets = layout("flux1", "tiny", tmp_path)
    settings = settings_with(r"adapter.include=blocks\.0\..*to_[qk]$", "adapter.exclude=^single")
    chosen = ["transformer_blocks.0.attn.to_k", "transformer_blocks.0.attn.to_q"]
    assert chosen_layers(targets, settings.adapter) == chosen
    width = module.get_submodule(chosen[0]).in_features
    assert adapter_weight_count(module, targets, settings) == 2 * 16 * 2 * width
    for assignment in ("adapter.include=attn2", "adapter.exclude=blocks"):
        with pytest.raises(BadSetting, match=r"names like \w*transformer_blocks\.0") as refusal:
            adapter_weight_count(module, targets, settings_with(assignment))
        assert assignment.startswith(refusal.value.key)
