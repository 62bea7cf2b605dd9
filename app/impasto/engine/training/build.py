"""Loads the denoiser as a plan says, and sets it up for the run's method."""

import functools
from collections.abc import Sequence

import torch
from torch import nn

from impasto.engine.adapters.adapter import Adapter, adapter_weight_count, build_adapter
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.adapters.frozen import FrozenLoras, read_frozen
from impasto.engine.adapters.layers import DoraLayer, column_lengths
from impasto.engine.adapters.start import check_start, start_from
from impasto.engine.device.block_swap import one_pass
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.device.fusion import use_fusion
from impasto.engine.device.graphs import GraphRunner
from impasto.engine.device.offload import Offloader
from impasto.engine.device.policy import DTYPES
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import load, load_frozen, meta_model, reload
from impasto.engine.loading.placement import Placement, spread
from impasto.engine.optimizers.max_norm import MaxNorm
from impasto.engine.optimizers.optimizer import Optimizer
from impasto.engine.training.denoiser import Denoiser, Predictor
from impasto.engine.training.expert_schedule import expert_count
from impasto.engine.training.experts import ExpertsTrainer
from impasto.engine.training.full import FullTrainer, chosen_weights
from impasto.engine.training.slider import SliderDenoiser, SliderTrainer
from impasto.engine.training.text_encoders import adapted_parts, add_embedding, trained_encoders
from impasto.engine.training.trainer import AdapterTrainer, Trainer
from impasto.planning.frozen_loras import frozen_loras
from impasto.planning.plan import Plan
from impasto_system.progress import SILENT, Reporter


def load_trainer(
    family: Family,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
    triggers: Sequence[str],
    is_new: bool = True,
    only_draws: bool = False,
) -> Trainer:
    """Load the denoiser and build the trainer for `train.method`.

    Unless `is_new`, the adapter is not initialised: a checkpoint is about to be restored.
    With `only_draws` it takes no steps, and so needs no training adapter.
    """
    module = load_module(family, plan, device, reporter)
    runner = GraphRunner(device, plan.graph, reporter)
    if family.settings.train.method == "full":
        dtype, names = DTYPES[plan.precision], trained_encoders(family)
        encoders = {name: load(family.model, name, device, dtype) for name in names}
        return FullTrainer(Predictor(family, module, runner, text_encoders=encoders))
    # Take the layers now, before the adapter changes their names.
    layers = dict(module.named_modules())
    denoiser = adapt(family, module, plan, runner, triggers)
    denoiser.frozen = hold_frozen_loras(family, module, plan, device, reporter, only_draws)
    adapter, limit = denoiser.adapter, family.settings.adapter.max_norm
    max_norm = MaxNorm(adapter, limit) if limit and isinstance(adapter, Adapter) else None
    optimizer = Optimizer(adapter, family.settings.train, plan.precision == "fp16", max_norm)

    def switch_to(expert: int) -> None:
        load_expert(expert, layers, family, plan, device, reporter)
        _measure_for_dora(denoiser)
        if denoiser.frozen:
            denoiser.frozen.use_expert(expert)

    initialise = functools.partial(_initialise, denoiser)
    trainer_class = SliderTrainer if isinstance(denoiser, SliderDenoiser) else AdapterTrainer
    trainer = trainer_class(denoiser, optimizer)
    if family.components.experts:
        # Build it before `initialise`, since it snapshots the untrained adapter for all experts.
        trainer = ExpertsTrainer(denoiser, optimizer, switch_to, initialise)
    if is_new:
        initialise(0)
        if path := family.settings.adapter.start:
            reporter.notice(f"The adapter starts from {path.name}.")
    return trainer


def trained_weight_count(family: Family) -> int:
    """Count the denoisers' trained weights without loading them. Refuse filters that leave none."""
    settings, module = family.settings, family.meta_denoiser
    if settings.train.method == "full":
        chosen_weights(module, settings.adapter)
        # A checkpoint holds them all, trained or not.
        models = [module, *(meta_model(family.model, name) for name in trained_encoders(family))]
        return sum(weight.numel() for model in models for weight in model.parameters())
    if settings.train.method == "embedding":
        return 0
    count = adapter_weight_count(module, family.adapter_targets(module), settings)
    return count * expert_count(family)


def check_starting_adapter(family: Family) -> None:
    if path := family.settings.adapter.start:
        check_start(family.meta_denoiser, family, path)


def check_frozen_loras(family: Family, reporter: Reporter) -> None:
    """Download the training adapter, and refuse a LoRA that does not fit, before weights load."""
    for lora in frozen_loras(family.settings):
        lora.files(family.model.spec, reporter)
        read_frozen(lora, family, SILENT)


def hold_frozen_loras(
    family: Family,
    module: nn.Module,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
    only_draws: bool,
) -> FrozenLoras | None:
    """Put the run's frozen LoRAs, if it has any, around the module's layers and their adapter."""
    loras = [lora for lora in frozen_loras(family.settings) if lora.in_samples or not only_draws]
    if not loras:
        return None
    return FrozenLoras(loras, family, module, DTYPES[plan.precision], device, reporter)


def export_names(denoiser: Predictor) -> dict[str, str]:
    """Map each adapted layer to its name in an exported file."""
    if not (isinstance(denoiser, Denoiser) and isinstance(denoiser.adapter, Adapter)):
        return {}

    def name(layer: str) -> str:
        part, _, rest = layer.partition(".")
        is_text = part in denoiser.family.components.trainable_text
        return f"{part}.text_model.{rest}" if is_text else denoiser.family.export_name(layer)

    return {layer: name(layer) for layer in denoiser.adapter.layers}


def load_module(
    family: Family,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
    placement: Placement | None = None,
) -> nn.Module:
    reporter.progress("Loading the model")
    name, dtype = family.components.denoiser, DTYPES[plan.precision]
    if plan.weights != "full" or plan.stream:
        placement = Placement.of(plan, family.blocks)
    loader = load if family.settings.train.method == "full" else load_frozen
    module: nn.Module = loader(family.model, name, device, dtype, placement)
    resident = [block for block in family.blocks(module) if not BlockRunner.of(block).fetch]
    for block in spread(resident, plan.recompute, lambda _: 1):
        BlockRunner.of(block).gradient_checkpointing = True
    use_fusion(plan.compile)
    for block in family.blocks(module):
        if plan.keep_attention:
            BlockRunner.of(block).keeps_attention = True
        if plan.offload:
            BlockRunner.of(block).offloader = Offloader(plan.overlap and device.type == "cuda")
    return module


def load_expert(
    expert: int,
    layers: dict[str, nn.Module],
    family: Family,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
) -> None:
    """Put an expert's frozen weights into the layers of a module from `load_module`."""
    title, component = list(family.components.experts.items())[expert]
    reporter.progress(f"Loading the {title.replace('_', '-')} expert")
    dtype, placement = DTYPES[plan.precision], Placement.of(plan, family.blocks)
    reload(layers, family.model, component, device, dtype, placement)


def adapt(
    family: Family, module: nn.Module, plan: Plan, runner: GraphRunner, triggers: Sequence[str]
) -> Denoiser:
    """Add the adapter or the embedding, and load any text encoders that it trains."""
    settings, dtype = family.settings, DTYPES[plan.precision]
    names = trained_encoders(family)
    encoders = {name: load_frozen(family.model, name, runner.device, dtype) for name in names}
    weights: FlatWeights
    if settings.train.method == "embedding":
        weights = add_embedding(family, encoders, triggers[0])
    else:
        others = adapted_parts(family, encoders) if encoders else {}
        weights = build_adapter(module, family.adapter_targets(module), settings, others)
        if settings.train.method == "slider":
            return SliderDenoiser(family, module, runner, weights, text_encoders=encoders)
    return Denoiser(family, module, runner, weights, text_encoders=encoders)


def _initialise(denoiser: Denoiser, expert: int) -> None:
    """Give the adapter its first weights for the expert that the module holds."""
    family, adapter = denoiser.family, denoiser.adapter
    weights = adapter.split(adapter.master)
    for name, layer in denoiser.module.named_modules():
        if isinstance(layer, DoraLayer):
            # Frozen LoRAs hold the layer as their `base`.
            weights[f"{name.removesuffix('.base')}.magnitude"].copy_(layer.frozen_lengths)
    adapter.sync_working_copy()
    if path := family.settings.adapter.start:
        assert isinstance(adapter, Adapter)
        start_from(adapter, family, path, [*family.components.experts, ""][expert])


def _measure_for_dora(denoiser: Denoiser) -> None:
    with one_pass(denoiser.module):
        for block in denoiser.family.blocks(denoiser.module):
            layers = [layer for layer in block.modules() if isinstance(layer, DoraLayer)]
            if layers and (fetch := BlockRunner.of(block).fetch):
                fetch(False)
            for layer in layers:
                layer.frozen_lengths.copy_(column_lengths(layer.base))
