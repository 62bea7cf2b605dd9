"""Checks a family's own layers against the CPU, at their published widths.

A kernel can pass on plain tensors and still fail on a model's shapes and strides, as cuDNN's
backward pass does in FLUX.1 on torch 2.11, and fused attention does in any VAE on RX 7000.
"""

import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers.models.autoencoders  # noqa: F401  Lazily, this slow import takes longer still.
import torch
from torch import nn
from torch.nn import functional

from impasto.engine.device.attention import use_attention
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.device.policy import DTYPES, apply_policy
from impasto.engine.encoding.route import Route
from impasto.engine.families import family_for
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import drop_idle_layers, empty_model, load, release_memory
from impasto.engine.loading.stored_layers import keep_stored_dtype
from impasto.engine.optimizers.optimizer import FIRST_LOSS_SCALE
from impasto.engine.probe.checks import BadInput, compare, compiling
from impasto.engine.probe.inputs import nominal_settings, random_batch
from impasto.engine.probe.speed import measure_speeds
from impasto.engine.tensors import Tensors, all_finite, in_type, to_device
from impasto.engine.training.build import adapt, load_module
from impasto.engine.training.denoiser import Denoiser
from impasto.models.lookup import describe_model
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.hardware import Hardware
from impasto.planning.plan import Plan, VaeRoute
from impasto.planning.speed_records import keep_speeds
from impasto_backends.policy import Policy
from impasto_system.errors import ImpastoError
from impasto_system.progress import SILENT

_torchs_attention = torch._C._nn.scaled_dot_product_attention
_CPU = torch.device("cpu")
# The sizes at which a CPU gets through the blocks, or the VAE, in seconds.
_BLOCKS_SIDE, _VAE_SIDE, _TOKENS = 256, 128, 96
_KEPT = ", with attention's output kept,"
# The relative error allowed. docs/evidence.md has what rounding gives.
_BLOCKS_TOLERANCE = {"bf16": 0.1, "fp16": 0.03, "fp32": 0.01}
_VAE_TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.02, torch.float32: 0.01}


def blocks(policy: Policy, family: str, side: int) -> str:
    """Compare the output and the adapter's gradient of a block of each kind, on random weights."""
    plan, dtype = _plan_for(policy), DTYPES[policy.dtypes[0]]
    with _shallow(family) as subject:
        batch, device = _small_batch(subject, side, dtype), _use(policy)
        module = load_module(subject, plan, device, SILENT)
        # Take the weights now, before the adapter changes the layers' names.
        weights = module.state_dict()
        denoiser = adapt(subject, module, plan, GraphRunner(device, False, SILENT), ())
        reference = _on_cpu(subject, weights, replace(plan, precision="fp32"))
        # Math attention has no size-dependent kernels, and at the full size it may not fit.
        is_fused = plan.attention != "math"

        def on_device() -> Tensors:
            if is_fused:
                full_size = random_batch(subject, side, dtype)
                if not all_finite(_outputs_and_gradients(denoiser, full_size)):
                    raise ArithmeticError("the gradients are not finite at the full size")
            results = _outputs_and_gradients(denoiser, batch)
            if is_fused and subject.model.spec.footprint.attention_share:
                # The kernel's backward pass then reads inputs that were computed a second time.
                for block in subject.blocks(module):
                    BlockRunner.of(block).keeps_attention = True
                kept = _outputs_and_gradients(denoiser, batch)
                results |= {f"{name}{_KEPT}": value for name, value in kept.items()}
            return results

        on_cpu = partial(_outputs_and_gradients, reference, in_type(batch, torch.float32))
        actual, expected = _side_by_side(policy, on_device, on_cpu)
    expected = {name: expected[name.removesuffix(_KEPT)] for name in actual}
    return compare(actual, expected, _BLOCKS_TOLERANCE[plan.precision])


def compiled_blocks(policy: Policy, family: str, side: int) -> str:
    """Compare compiled blocks with eager ones, which `blocks` has compared with the CPU.

    The run then finds these kernels in the compiler's cache.
    """
    plan = _plan_for(policy)
    with _shallow(family) as subject:
        batch, device = _small_batch(subject, side, DTYPES[plan.precision]), _use(policy)
        module = load_module(subject, plan, device, SILENT)
        denoiser = adapt(subject, module, plan, GraphRunner(device, False, SILENT), ())
        expected = _outputs_and_gradients(denoiser, batch)
        with compiling():
            actual = _outputs_and_gradients(denoiser, batch)
    return compare(actual, expected, _BLOCKS_TOLERANCE[plan.precision])


def vae(policy: Policy, route: VaeRoute, model: dict[str, Any]) -> str:
    """Compare the encoding and the decoding of a tile. It uses the model's own weights."""
    settings = nominal_settings({"model": model})
    family = family_for(describe_model(settings.model.source, settings.model), settings)
    plan = Plan(precision=policy.dtypes[0], attention="math", recompute=0, graph=False, vae=route)
    vae_route = Route.of_vae(plan, _use(policy))
    # Fall back to fp32 as a run does, since some VAEs overflow in fp16 on any GPU.
    for dtype in dict.fromkeys((vae_route.dtype, torch.float32)):
        with vae_route.kernels():
            autoencoder = _load_vae(family, vae_route.device, dtype)
            actual = _round_trip(family, autoencoder, vae_route.device, dtype)
        if all_finite(actual) or dtype != torch.float16:
            break
    _use(_trusted(policy))
    # With the weights as they were rounded, and from the same latent, only the arithmetic differs.
    on_cpu = autoencoder.to(_CPU).float()
    expected = _round_trip(family, on_cpu, _CPU, torch.float32, actual["the latent"])
    if not expected["the latent"].isfinite().all():
        raise BadInput("the VAE's weights are damaged")
    return compare(actual, expected, _VAE_TOLERANCE[dtype])


def speeds(policy: Policy) -> str:
    """Return `Speeds` with the policy's first dtype and kernel as JSON, and keep them."""
    measured = measure_speeds(_use(policy), DTYPES[policy.dtypes[0]])
    keep_speeds(Hardware.in_use().name, measured)
    return json.dumps(asdict(measured))


def _plan_for(policy: Policy) -> Plan:
    return Plan(precision=policy.dtypes[0], attention=policy.attention[0], recompute=1, graph=False)


@contextlib.contextmanager
def _shallow(family: str) -> Iterator[Family]:
    """Yield a family with few blocks and random weights. It reads its configs lazily."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = write_random_model(family_spec(family), "shallow", Path(folder))
        yield family_for(model, nominal_settings())


def _small_batch(family: Family, side: int, dtype: torch.dtype) -> Tensors:
    batch = random_batch(family, min(side, _BLOCKS_SIDE), dtype)
    return batch | {"text": batch["text"][:, :_TOKENS]} if "text" in batch else batch


def _side_by_side(
    policy: Policy, on_device: Callable[[], Tensors], on_cpu: Callable[[], Tensors]
) -> tuple[Tensors, Tensors]:
    """Compute the device's result and the CPU's reference, at the same time if they are two."""
    if policy.device == "cpu":
        actual = on_device()
        _use(_trusted(policy))
        return actual, on_cpu()
    tested = functional.scaled_dot_product_attention

    def by_device(*arguments: Any, **options: Any) -> torch.Tensor:
        # Ours switches torch's kernels for wide heads, which would affect the other thread too.
        query = arguments[0] if arguments else options["query"]
        return (_torchs_attention if query.is_cpu else tested)(*arguments, **options)

    functional.scaled_dot_product_attention = by_device
    try:
        with ThreadPoolExecutor(1) as pool:
            reference = pool.submit(on_cpu)
            return on_device(), reference.result()
    finally:
        functional.scaled_dot_product_attention = tested


def _use(policy: Policy) -> torch.device:
    device = apply_policy(policy)
    use_attention(policy.attention[0])
    return device


def _trusted(policy: Policy) -> Policy:
    return replace(policy, attention=("math",), cudnn=False)


def _outputs_and_gradients(denoiser: Denoiser, batch: Tensors) -> Tensors:
    """Run a batch, and again with a padded caption, whose mask leads to another kernel."""
    cases, adapter, results = {"": batch}, denoiser.adapter, {}
    if "text" in batch:
        length = batch["text"].shape[1]
        cases[" with padding"] = batch | {"text_mask": (torch.arange(length) < length - 1)[None]}
    for label, case in cases.items():
        inputs = to_device(case, denoiser.runner.device)
        output = denoiser.family.predict(denoiser.module, inputs).float()
        # The loss is scaled as in a run. With less, fp16 gradients underflow in fused attention.
        weight = (inputs["weight"] * FIRST_LOSS_SCALE).sum()
        adapter.gradient.zero_()
        adapter.add_gradient_of((output * inputs["target"]).mean() * weight)
        results[f"the output{label}"] = output.detach().cpu()
        results[f"the gradient{label}"] = adapter.gradient.cpu().clone()
    return results


def _on_cpu(family: Family, weights: Tensors, plan: Plan) -> Denoiser:
    """Build the same denoiser in fp32. Its weights are upcast only while in use, to spare RAM."""
    model, component = family.model, family.components.denoiser
    module = drop_idle_layers(empty_model(model, component), model, component)
    for name, layer in module.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            keep_stored_dtype(layer, weights[f"{name}.weight"].cpu(), None, torch.float32, False)
    rest = {name: weights[name].to(_CPU, torch.float32) for name, _ in module.named_parameters()}
    module.load_state_dict(rest, strict=False, assign=True)
    return adapt(
        family, module.eval().requires_grad_(False), plan, GraphRunner(_CPU, False, SILENT), ()
    )


def _load_vae(family: Family, device: torch.device, dtype: torch.dtype) -> Any:
    release_memory(device)
    assert family.components.autoencoder
    try:
        return load(family.model, family.components.autoencoder, device, dtype)
    except ImpastoError as error:
        raise BadInput(error.cause) from error


@torch.no_grad()
def _round_trip(
    family: Family,
    autoencoder: Any,
    device: torch.device,
    dtype: torch.dtype,
    decoded: torch.Tensor | None = None,
) -> Tensors:
    latent = family.encode_media(autoencoder, _tile().to(device, dtype))
    picture = family.decode_media(autoencoder, latent if decoded is None else decoded)
    return {"the latent": latent.cpu(), "the decoded picture": picture.cpu()}


def _tile() -> torch.Tensor:
    """Paint soft patches of colour with a little grain, as a photo has."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.rand(1, 3, 6, 6, generator=generator) * 1.6 - 0.8
    tile = nn.functional.interpolate(patches, _VAE_SIDE, mode="bicubic")
    tile += 0.05 * torch.randn(tile.shape, generator=generator)
    return tile.clamp(-1, 1).bfloat16().float().unsqueeze(2)
