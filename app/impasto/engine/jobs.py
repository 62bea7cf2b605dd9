"""An engine's two tasks. The stages have the card in turn: text, pictures, then the denoiser."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Sequence

import torch
from torch._inductor import config as inductor_config

from impasto.catalog.model_folder import ModelFolder
from impasto.catalog.plan import Plan
from impasto.dataset.captions import TRIGGER_PLACEHOLDER
from impasto.dataset.training_set import TrainingSet
from impasto.engine.adapters.adapter import Adapter, weight_shapes
from impasto.engine.apply_policy import DTYPES
from impasto.engine.batches import Batches
from impasto.engine.capture import Runner
from impasto.engine.encoding import Latents, Texts, list_cut_captions
from impasto.engine.families import family_for
from impasto.engine.families.base import Family
from impasto.engine.link import RunLink
from impasto.engine.loading import load, skeleton
from impasto.engine.loop import Loop
from impasto.engine.memory.blocks import BlockRunner
from impasto.engine.memory.placement import Placement, spread
from impasto.engine.optimizer import Optimizer
from impasto.engine.sampling import Sampler
from impasto.engine.saving import Saver, check_space
from impasto.engine.step import Denoiser, Step
from impasto.runs import events
from impasto.runs.checkpoints import Description, Saved
from impasto.runs.resolve import resolved
from impasto.settings.model import Settings
from impasto_common.progress import Reporter


def train(
    link: RunLink,
    settings: Settings,
    model: ModelFolder,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
) -> None:
    family, dtype = family_for(model, settings), DTYPES[plan.precision]
    check_space(link.run, settings, _weight_count(family))
    examples = [*data.train, *data.validation] if data.held_out else list(data.train)
    prompts = _with_trigger(settings.sample.prompts, data.triggers)

    list_cut_captions(family, examples, link)
    texts = Texts(family, device, plan)
    texts.prepare([*(c for example in examples for c in example.captions), *prompts], link)

    latents = Latents(family, device, plan)
    mirrored = [(example, True) for example in data.train] if settings.data.flip else []
    latents.prepare([(example, False) for example in examples] + mirrored, link)

    batches = Batches(family, data, texts, latents, dtype, plan.graph or plan.compile)
    denoiser = load_denoiser(family, plan, device, link)
    if plan.compile:
        compile_blocks(denoiser, len({example.framing.bucket for example in data.train}) > 1)
    step = Step(denoiser, Optimizer(denoiser.adapter, settings.train, plan.precision == "fp16"))
    saver = Saver(step, _describe(denoiser, data), settings, link)
    start, total = saver.restore(), resolved(settings.train.steps)
    if device.type != "cpu" and start < total:
        _rehearse(step, batches, plan, link)
    link.emit(events.Training(step=start, total=total, plan=dataclasses.asdict(plan)))
    Loop(
        settings=settings,
        batches=batches,
        take_step=step,
        saver=saver,
        sampler=Sampler(denoiser, texts, prompts, dtype, link),
        link=link,
        step=start,
    ).run()


def sample(
    link: RunLink,
    settings: Settings,
    model: ModelFolder,
    saved: Saved,
    prompts: Sequence[str],
    plan: Plan,
    device: torch.device,
) -> None:
    family, dtype = family_for(model, settings), DTYPES[plan.precision]
    prompts = _with_trigger(prompts or settings.sample.prompts, saved.about.triggers)
    texts = Texts(family, device, plan)
    texts.prepare(prompts, link)
    denoiser = load_denoiser(family, plan, device, link)
    denoiser.adapter.load(saved.weights())
    Sampler(denoiser, texts, prompts, dtype, link).draw(saved.step, again=True)


def load_denoiser(family: Family, plan: Plan, device: torch.device, reporter: Reporter) -> Denoiser:
    reporter.progress("Loading the model")
    settings = family.settings
    placement = Placement(
        find_blocks=family.blocks,
        weights=plan.weights,
        products=plan.products,
        stream=plan.stream,
        overlap=plan.overlap,
    )
    is_plain = plan.weights == "full" and not plan.stream
    name, dtype = family.components.denoiser, DTYPES[plan.precision]
    module = load(family.model, name, device, dtype, None if is_plain else placement)
    rank, alpha = resolved(settings.adapter.rank), resolved(settings.adapter.alpha)
    adapter = Adapter(module, family.adapter_targets(module), rank, alpha, settings.train.seed)
    for block in spread(family.blocks(module), plan.recompute, lambda _: 1):
        BlockRunner.of(block).recomputes = True
    return Denoiser(family, module, adapter, Runner(device, plan.graph, reporter))


def compile_blocks(denoiser: Denoiser, for_any_bucket: bool) -> None:
    """Only transformer blocks: compiling a UNet's convolutions takes long, and slows them."""
    family = denoiser.family
    # In torch 2.11 this analysis fails on sizes that are left open.
    if for_any_bucket and hasattr(inductor_config.triton, "coalesce_tiling_analysis"):
        inductor_config.triton.coalesce_tiling_analysis = False
    # torch 2.7 compiles anew for each attention processor object, though they hold no state.
    shared: dict[type, object] = {}
    for layer in denoiser.module.modules():
        if (processor := vars(layer).get("processor")) and not vars(processor):
            vars(layer)["processor"] = shared.setdefault(type(processor), processor)
    for block in family.blocks(denoiser.module):
        if "Transformer" in type(block).__name__:
            BlockRunner.of(block).compile(family.token_dimensions if for_any_bucket else {})


def _rehearse(step: Step, batches: Batches, plan: Plan, reporter: Reporter) -> None:
    """Confirms the plan on the largest bucket.

    With graphs every bucket has its plain call now, while their pool is still empty: later there
    might be no room for both. The largest is then captured first, so that the rest fit inside it.
    """
    trials = list(itertools.islice(batches.one_of_each_shape(), None if plan.graph else 1))
    trials += trials[:1] if plan.graph else []
    for done, batch in enumerate(trials):
        reporter.progress("Compiling" if plan.compile else "Trying the plan", done, len(trials))
        step.rehearse(batch)


def _with_trigger(prompts: Sequence[str] | None, triggers: Sequence[str]) -> list[str]:
    return [prompt.replace(TRIGGER_PLACEHOLDER, ", ".join(triggers)) for prompt in prompts or [""]]


def _weight_count(family: Family) -> int:
    module = skeleton(family.model, family.components.denoiser)
    rank = resolved(family.settings.adapter.rank)
    return sum(map(math.prod, weight_shapes(module, family.adapter_targets(module), rank).values()))


def _describe(denoiser: Denoiser, data: TrainingSet) -> Description:
    family, settings = denoiser.family, denoiser.family.settings
    # All that decides whether two validation losses compare.
    levels = settings.noise.model_dump(exclude={"offset", "min_snr_gamma"})
    measured_on = data.fingerprint, levels, settings.data.unmasked_weight, family.process.prediction
    return Description(
        step=0,
        family=family.model.spec.name,
        rank=resolved(family.settings.adapter.rank),
        alpha=resolved(family.settings.adapter.alpha),
        prediction=family.process.prediction,
        export_names={layer: family.export_name(layer) for layer in denoiser.adapter.layers},
        triggers=data.triggers,
        pictures=len(data.train),
        data_fingerprint=hashlib.sha256(ascii(measured_on).encode()).hexdigest(),
    )
