"""The engine's tasks. Their stages use the GPU in turn: text encoders, VAE, then denoiser."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from impasto.dataset.examples.training_set import TrainingSet
from impasto.engine.encoding.cache import remove_unfinished_entries
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.families import family_for
from impasto.engine.families.base import Family
from impasto.engine.judging.judge import Judge
from impasto.engine.link import RunLink
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.engine.sampling.drawn_examples import draw_examples
from impasto.engine.sampling.sampler import Sampler
from impasto.engine.training import build, timing
from impasto.engine.training.batches import Batches
from impasto.engine.training.checkpointing import Checkpointer, check_space
from impasto.engine.training.denoiser import Predictor
from impasto.engine.training.faithfulness import measure_cosines
from impasto.engine.training.loop import TrainingLoop
from impasto.engine.training.slider_batches import SliderBatches
from impasto.engine.training.trainer import AdapterTrainer, Trainer
from impasto.engine.training.warm_up import warm_up
from impasto.models.distilled import distilled_spec
from impasto.models.folder import ModelFolder
from impasto.planning.judge_prompts import judge_prompts, steps_between_judgements, with_triggers
from impasto.planning.plan import Mode, Plan
from impasto.planning.quantized_files import quantization_notices
from impasto.runs import events
from impasto.runs.checkpoints import Checkpoint, CheckpointMetadata, list_checkpoints, numerics
from impasto.runs.outputs.results import export_results
from impasto.runs.starting import provenance
from impasto.settings.prompts import texts_to_encode
from impasto.settings.resolved import ResolvedSettings
from impasto_system.progress import Reporter
from impasto_system.text import counted

# Some builds of torch have no torch.distributed, so a run on one GPU must not import it.
if TYPE_CHECKING:
    from impasto.engine.distributed.process_group import ProcessGroup


def train(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
    group: "ProcessGroup | None" = None,
    after_step: Callable[[float], None] = lambda _: None,
    after_trial: Callable[[Mapping[Mode, float]], None] | None = None,
) -> None:
    """Train from the last checkpoint to the end: alone, or as the leader of a `group`.

    `after_trial` is given the cosines of a new run's quantized mode, and may call for another plan.
    """
    family = family_for(model, settings)
    remove_unfinished_entries(link.run)
    check_space(link.run, settings, build.trained_weight_count(family), plan.precision)
    _warn_of_limits(family, data, link)
    build.check_frozen_loras(family, link)
    if checkpoints := list_checkpoints(link.run):
        _check_base_weights(family, checkpoints[-1], link)
    else:
        build.check_starting_adapter(family)
        if adapter := settings.model.held_adapter:
            kept = "training stable" if model.spec.training_adapter else "the model's distillation"
            link.notice(
                f"The training adapter {Path(adapter).name} keeps {kept}. "
                "Samples and your LoRA are without it."
            )
        if model.spec.notice:
            link.notice(model.spec.notice)
        for notice in unused_weight_notices(model):
            link.notice(notice)
        for notice in quantization_notices(model, settings, plan):
            link.notice(notice)
    pictures = provenance.pictures_of(settings, data)
    if news := provenance.check_pictures(link.run, pictures):
        link.notice(news)
    # A new model takes a while to hash, which need not hold up the other stages.
    digests = ThreadPoolExecutor(1).submit(provenance.weights_of, model, settings)
    saved_step = checkpoints[-1].step if checkpoints else 0

    def try_mode(trainer: Trainer, batches: Batches) -> None:
        nonlocal plan
        if after_trial and not saved_step and plan.weights != "full" and plan.cosine is None:
            assert isinstance(trainer, AdapterTrainer)
            link.progress("Comparing with the exact model")
            after_trial(cosines := measure_cosines(trainer, batches.trial(), plan))
            plan = dataclasses.replace(plan, cosine=cosines.get(plan.mode))

    inputs, batches, own = prepare(family, data, plan, device, link, saved_step, group, try_mode)
    provenance.write_pictures(link.folder_to_save_in(), pictures)
    settings = family.settings = timing.fit_to_minutes(link, own, batches, data, plan)
    with group.leading(own, batches) if group else contextlib.nullcontext(own) as trainer:
        metadata = _metadata(trainer.denoiser, data, plan, digests.result())
        checkpointer = Checkpointer(trainer, batches, metadata, link)
        start, changes = checkpointer.restore()
        link.emit(
            events.TrainingBegan(
                step=start,
                total=settings.train.steps,
                plan=dataclasses.asdict(plan) | {"graph": own.uses_graphs},
                changes=changes,
                held_out=data.held_out,
            )
        )
        sampler = Sampler(trainer, inputs, _prompts(settings.sample.prompts, data.triggers), link)
        judge = Judge(settings, data, inputs.latents, trainer, sampler, link)
        judge.resume_at(start)
        loop = TrainingLoop(
            settings=settings,
            batches=batches,
            trainer=trainer,
            checkpointer=checkpointer,
            sampler=sampler,
            judge=judge,
            link=link,
            after_step=after_step,
            step=start,
        )
        with timing.recorded(link, trainer, data, plan):
            loop.run()


def prepare(
    family: Family,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
    saved_step: int,
    group: "ProcessGroup | None",
    when_loaded: Callable[[Trainer, Batches], None] = lambda *_: None,
) -> tuple[Inputs, Batches, Trainer]:
    """Fill the cache, load and warm up, on every rank. Only the leader knows `saved_step`."""
    settings, triggers = family.settings, data.triggers
    saved_step = group.from_leader(saved_step) if group else saved_step
    prompts = texts_to_encode(_prompts(settings.sample.prompts, triggers), settings)
    if steps_between_judgements(settings):
        prompts += [probe.prompt for probe in judge_prompts(settings, triggers)]
    if settings.slider.has_prompts:
        prompts += [settings.slider.less, settings.slider.more]
    inputs = Inputs(family, plan, device, triggers)
    inputs.encode(prompts, data, reporter, group)
    batches_class = SliderBatches if settings.train.method == "slider" else Batches
    batches = batches_class(inputs, data, plan.graph or plan.compile, group.replica if group else 0)
    plan = dataclasses.replace(plan, graph=plan.graph and not batches.has_too_many_shapes)
    load = group.load_trainer if group else build.load_trainer
    trainer = load(family, plan, device, reporter, triggers, is_new=not saved_step)
    if data.is_drawn:
        assert isinstance(trainer, AdapterTrainer)
        draw_examples(trainer.denoiser, inputs, data.train, reporter, group)
    when_loaded(trainer, batches)
    if device.type != "cpu" and saved_step < settings.train.steps:
        warm_up(trainer, batches, plan, reporter)
    return inputs, batches, trainer


def sample(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    checkpoint: Checkpoint,
    prompts: Sequence[str],
    plan: Plan,
    device: torch.device,
) -> None:
    """Draw a checkpoint's samples, of `prompts` or else of the run's own."""
    family, triggers = family_for(model, settings), checkpoint.metadata.triggers
    _check_base_weights(family, checkpoint, link)
    prompts = _prompts(prompts or settings.sample.prompts, triggers)
    inputs = Inputs(family, plan, device, triggers)
    inputs.encode(texts_to_encode(prompts, settings), None, link)
    trainer = build.load_trainer(
        family, plan, device, link, triggers, is_new=False, only_draws=True
    )
    trainer.restore(checkpoint)
    Sampler(trainer, inputs, prompts, link).draw(checkpoint.step, again=True)


def judge_run(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
) -> None:
    """Judge every checkpoint. A run that has ended then gets its best one exported."""
    # The starting adapter is not needed, and its file may have gone.
    plain = settings.adapter.model_copy(update={"start": None})
    family = family_for(model, settings.model_copy(update={"adapter": plain}))
    checkpoints = list_checkpoints(link.run)
    _check_base_weights(family, checkpoints[-1], link)
    triggers = checkpoints[-1].metadata.triggers
    inputs = Inputs(family, plan, device, triggers)
    probes = [probe.prompt for probe in judge_prompts(settings, data.triggers)]
    inputs.encode([*probes, *texts_to_encode([], settings)], data, link)
    trainer = build.load_trainer(family, plan, device, link, triggers, only_draws=True)
    sampler = Sampler(trainer, inputs, [], link)
    judge = Judge(settings, data, inputs.latents, trainer, sampler, link)
    link.emit(judge.judge_all(checkpoints))
    sampler.write_grid()
    if link.state().status in ("finished", "stopped"):
        export_results(link.run, settings, link, ["best"])


def _prompts(given: Sequence[str] | None, triggers: Sequence[str]) -> list[str]:
    return [with_triggers(prompt, triggers) for prompt in given or [""]]


def _check_base_weights(family: Family, checkpoint: Checkpoint, reporter: Reporter) -> None:
    if digests := checkpoint.metadata.base_weights:
        reporter.progress("Checking the model")
        provenance.check_weights(digests, provenance.weights_of(family.model, family.settings))


def _warn_of_limits(family: Family, data: TrainingSet, reporter: Reporter) -> None:
    source, settings = family.model.spec.source, family.settings
    stills = {example.location for example in data.own if example.frames == 1}
    if stills and family.continues_first_frames and source and not source.optional:
        reporter.notice(
            f"The data has {counted(len(stills), 'still')}. This model is given a clip's first "
            "frame, so from a still it learns only to copy. Train it on clips."
        )
    if settings.model.expert and settings.sample.every:
        reporter.notice(
            "Samples are drawn by this expert alone. ComfyUI will use it beside the other."
        )


def _metadata(
    denoiser: Predictor, data: TrainingSet, plan: Plan, base_weights: dict[str, str]
) -> CheckpointMetadata:
    family, settings = denoiser.family, denoiser.family.settings
    return CheckpointMetadata(
        step=0,
        family=family.model.spec.full_name,
        rank=settings.adapter.rank,
        alpha=settings.adapter.alpha,
        conv_rank=settings.adapter.conv_rank,
        conv_alpha=settings.adapter.conv_alpha,
        prediction=family.process.prediction,
        export_names=build.export_names(denoiser),
        triggers=data.triggers,
        pictures=0 if data.is_drawn else len({example.location for example in data.own}),
        data_fingerprint=provenance.loss_basis(settings, data, family.process.prediction),
        method=settings.train.kind,
        experts=tuple(family.components.experts),
        base_weights=base_weights,
        numerics=numerics(dataclasses.asdict(plan)),
        is_distilled=bool(distilled_spec(family.model, settings.model)),
    )
