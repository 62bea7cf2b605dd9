"""An engine's tasks. The stages have the card in turn: text, pictures, then the denoiser."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from impasto.dataset.examples.training_set import TrainingSet
from impasto.dataset.folders.notices import counted
from impasto.engine.device.policy import DTYPES
from impasto.engine.distributed.single_process import SINGLE_PROCESS, SingleProcess
from impasto.engine.encoding.cache import remove_unfinished_entries
from impasto.engine.encoding.conditioning import source_of_samples
from impasto.engine.encoding.stages import Latents, Prompt, Texts, list_cut_captions
from impasto.engine.families import family_for
from impasto.engine.families.base import Family
from impasto.engine.judging.afterwards import judge_checkpoints
from impasto.engine.judging.judge import Judge
from impasto.engine.link import RunLink
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.engine.sampling.sampler import Sampler
from impasto.engine.training.batches import Batches, prompts_of
from impasto.engine.training.build import (
    check_starting_adapter,
    export_names,
    load_trainer,
    trained_weight_count,
)
from impasto.engine.training.build import compile_blocks as compile_blocks
from impasto.engine.training.build import load_denoiser as load_denoiser
from impasto.engine.training.checkpointing import Checkpointer, check_space
from impasto.engine.training.loop import TrainingLoop
from impasto.engine.training.text_encoders import Tokens
from impasto.engine.training.trainer import Trainer
from impasto.engine.training.warm_up import warm_up
from impasto.models.folder import ModelFolder
from impasto.planning.judge_prompts import (
    JudgePrompt,
    judge_prompts,
    steps_between_judgements,
    with_triggers,
)
from impasto.planning.plan import Plan
from impasto.runs import events
from impasto.runs.checkpoints import Checkpoint, CheckpointMetadata, list_checkpoints, numerics
from impasto.runs.outputs.results import export_results
from impasto.runs.starting import provenance
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.progress import Reporter


class Inputs:
    """The stages that fill the cache, for samples of `prompts` and for training on any `data`."""

    def __init__(
        self,
        family: Family,
        plan: Plan,
        device: torch.device,
        reporter: Reporter,
        prompts: Sequence[str] | None,
        triggers: Sequence[str],
        data: TrainingSet | None = None,
        team: SingleProcess = SINGLE_PROCESS,
        judged: Sequence[JudgePrompt] = (),
    ) -> None:
        self._replica = team.replica
        self._family, self._plan, self._dtype = family, plan, DTYPES[plan.precision]
        self._prompts = [with_triggers(prompt, triggers) for prompt in prompts or [""]]
        self._source = source = source_of_samples(family)
        trained = data.train if data else ()
        examples = [*trained, *data.validation] if data and data.held_out else trained

        trains_text = family.settings.train.trains_text
        self.texts = Tokens(family, plan, triggers) if trains_text else Texts(family, device, plan)
        self.texts.lend(list_cut_captions(family, examples, reporter))
        drawn = [*self._prompts, *(probe.prompt for probe in judged)]
        asked = [*prompts_of(family, examples, False), *(Prompt(p, source) for p in drawn)]
        self.texts.prepare(asked, reporter, team)

        self.latents = Latents(family, device, plan)
        views = [(example, False) for example in examples]
        views += [(example, True) for example in trained if example.flip]
        if views or source:
            self.latents.prepare(views, reporter, [source] if source else [], team)

    def batches(self, data: TrainingSet, same_size: bool) -> Batches:
        return Batches(
            self._family, data, self.texts, self.latents, self._dtype, same_size, self._replica
        )

    def sampler(self, training: Trainer, link: RunLink) -> Sampler:
        return Sampler(
            training.denoiser,
            self.texts,
            self._prompts,
            self._plan,
            link,
            self._source,
            self.latents.conditioning(self._source),
            training.showing,
        )


def train(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
    team: SingleProcess = SINGLE_PROCESS,
    after_step: Callable[[float], None] = lambda _: None,
) -> None:
    family, total = family_for(model, settings), settings.train.steps
    remove_unfinished_entries(link.run)
    check_space(link.run, settings, trained_weight_count(family), plan.precision)
    if family.continues_first_frames and model.spec.source and not model.spec.source.optional:
        _warn_of_stills(data, link)
    if settings.model.expert and settings.sample.every:
        link.notice("Samples are drawn by this expert alone. ComfyUI will use it beside the other.")
    if saves := list_checkpoints(link.run):
        _check_base_weights(model, saves[-1], link)
    else:
        check_starting_adapter(family)
        for notice in unused_weight_notices(model):
            link.notice(notice)
    pictures = provenance.pictures_of(settings, data)
    if news := provenance.check_pictures(link.run, pictures):
        link.notice(news)
    # A new model takes a while to hash, which need not hold up the other stages.
    digests = ThreadPoolExecutor(1).submit(model.weight_digests)
    inputs, batches, own = prepare(family, data, plan, device, link, saves, team)
    provenance.write_pictures(link.folder_to_save_in(), pictures)
    with team.leading(own, batches) as training:
        saver = Checkpointer(training, _describe(own, data, plan, digests.result()), settings, link)
        start = saver.restore()
        link.emit(
            events.TrainingBegan(
                step=start,
                total=total,
                plan=dataclasses.asdict(plan),
                changes=saver.changes,
                held_out=data.held_out,
            )
        )
        sampler = inputs.sampler(training, link)
        judge = Judge(settings, data, inputs.latents, sampler, link, own.denoiser)
        if not judge.is_working and start < total:
            judge.withdraw_verdict(start)
        # A run that starts over may have other settings, so even its step 0 is drawn again.
        judge.forget_after(start or -1)
        TrainingLoop(
            settings=settings,
            batches=batches,
            take_step=training,
            saver=saver,
            sampler=sampler,
            judge=judge,
            link=link,
            after_step=after_step,
            step=start,
        ).run()


def prepare(
    family: Family,
    data: TrainingSet,
    plan: Plan,
    device: torch.device,
    reporter: Reporter,
    saves: Sequence[Checkpoint],
    team: SingleProcess,
) -> tuple[Inputs, Batches, Trainer]:
    """The stages before the loop, which every rank goes through. The leader's `saves` count."""
    settings, saved_steps = family.settings, team.from_leader([saved.step for saved in saves])
    prompts, triggers = settings.sample.prompts, data.triggers
    judged = judge_prompts(settings, triggers) if steps_between_judgements(settings) else ()
    inputs = Inputs(family, plan, device, reporter, prompts, triggers, data, team, judged)
    batches = inputs.batches(data, plan.graph or plan.compile)
    load = partial(load_trainer, family, plan, device, reporter, triggers, not saved_steps)
    training = team.load_training(family, plan, device, reporter, load)
    if plan.compile:
        compile_blocks(training.denoiser, len({example.kind[:3] for example in data.train}) > 1)
    if device.type != "cpu" and all(step < settings.train.steps for step in saved_steps):
        warm_up(training, batches, plan, reporter)
    return inputs, batches, training


def sample(
    link: RunLink,
    settings: ResolvedSettings,
    model: ModelFolder,
    saved: Checkpoint,
    prompts: Sequence[str],
    plan: Plan,
    device: torch.device,
) -> None:
    family, triggers = family_for(model, settings), saved.about.triggers
    _check_base_weights(model, saved, link)
    inputs = Inputs(family, plan, device, link, prompts or settings.sample.prompts, triggers)
    training = load_trainer(family, plan, device, link, triggers, is_new=False)
    training.restore(saved)
    inputs.sampler(training, link).draw(saved.step, again=True)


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
    saves = list_checkpoints(link.run)
    _check_base_weights(model, saves[-1], link)
    triggers = saves[-1].about.triggers
    judged = judge_prompts(settings, data.triggers)
    inputs = Inputs(family, plan, device, link, [], triggers, data, judged=judged)
    training = load_trainer(family, plan, device, link, triggers)
    sampler = inputs.sampler(training, link)
    judge = Judge(settings, data, inputs.latents, sampler, link, training.denoiser)
    link.emit(judge_checkpoints(judge, training, saves))
    sampler.write_grid()
    if link.state().status in ("finished", "stopped"):
        export_results(link.run, settings, link, ["best"])


def _check_base_weights(model: ModelFolder, saved: Checkpoint, reporter: Reporter) -> None:
    if saved.about.base_weights:
        reporter.progress("Checking the model")
        provenance.check_weights(saved.about.base_weights, model.weight_digests())


def _warn_of_stills(data: TrainingSet, reporter: Reporter) -> None:
    if stills := {example.file for example in data.own if example.frames == 1}:
        reporter.notice(
            f"The data has {counted(len(stills), 'still')}. This model is given a clip's first "
            "frame, so from a still it learns only to copy. Train it on clips."
        )


def _describe(
    training: Trainer, data: TrainingSet, plan: Plan, base_weights: dict[str, str]
) -> CheckpointMetadata:
    family, settings = training.denoiser.family, training.denoiser.family.settings
    return CheckpointMetadata(
        step=0,
        family=family.model.spec.full_name,
        rank=settings.adapter.rank,
        alpha=settings.adapter.alpha,
        prediction=family.process.prediction,
        export_names=export_names(training),
        triggers=data.triggers,
        pictures=len({example.file for example in data.own}),
        data_fingerprint=provenance.loss_basis(settings, data, family.process.prediction),
        method=settings.train.method,
        experts=tuple(family.components.experts),
        base_weights=base_weights,
        numerics=numerics(dataclasses.asdict(plan)),
    )
