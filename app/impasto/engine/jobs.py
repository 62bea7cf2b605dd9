"""An engine's two tasks. The stages have the card in turn: text, pictures, then the denoiser."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from impasto.catalog.model_folder import ModelFolder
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
from impasto.engine.memory.recompute import recompute
from impasto.engine.optimizer import Optimizer
from impasto.engine.plan import Plan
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
    texts = Texts(family, device, dtype)
    texts.prepare([*(c for example in examples for c in example.captions), *prompts], link)

    latents = Latents(family, device, dtype)
    mirrored = [(example, True) for example in data.train] if settings.data.flip else []
    latents.prepare([(example, False) for example in examples] + mirrored, link)

    denoiser = load_denoiser(family, plan, device, link)
    step = Step(denoiser, Optimizer(denoiser.adapter, settings.train, plan.precision == "fp16"))
    saver = Saver(step, _describe(denoiser, data), settings, link)
    start, total = saver.restore(), resolved(settings.train.steps)
    link.emit(events.Training(step=start, total=total, plan=dataclasses.asdict(plan)))
    Loop(
        settings=settings,
        batches=Batches(family, data, texts, latents, dtype, plan.graph),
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
    texts = Texts(family, device, dtype)
    texts.prepare(prompts, link)
    denoiser = load_denoiser(family, plan, device, link)
    denoiser.adapter.load(saved.weights())
    Sampler(denoiser, texts, prompts, dtype, link).draw(saved.step, again=True)


def load_denoiser(family: Family, plan: Plan, device: torch.device, reporter: Reporter) -> Denoiser:
    reporter.progress("Loading the model")
    settings = family.settings
    module = load(family.model, family.components.denoiser, device, DTYPES[plan.precision])
    rank, alpha = resolved(settings.adapter.rank), resolved(settings.adapter.alpha)
    adapter = Adapter(module, family.adapter_targets(module), rank, alpha, settings.train.seed)
    recompute(family.blocks(module), plan.recompute)
    return Denoiser(family, module, adapter, Runner(device, plan.graph, reporter))


def _with_trigger(prompts: Sequence[str] | None, triggers: Sequence[str]) -> list[str]:
    return [prompt.replace(TRIGGER_PLACEHOLDER, ", ".join(triggers)) for prompt in prompts or [""]]


def _weight_count(family: Family) -> int:
    module = skeleton(family.model, family.components.denoiser)
    rank = resolved(family.settings.adapter.rank)
    return sum(map(math.prod, weight_shapes(module, family.adapter_targets(module), rank).values()))


def _describe(denoiser: Denoiser, data: TrainingSet) -> Description:
    family = denoiser.family
    return Description(
        step=0,
        family=family.model.spec.name,
        rank=resolved(family.settings.adapter.rank),
        alpha=resolved(family.settings.adapter.alpha),
        prediction=family.process.prediction,
        export_names={layer: family.export_name(layer) for layer in denoiser.adapter.layers},
        triggers=data.triggers,
        pictures=len(data.train),
        data_fingerprint=data.fingerprint,
    )
