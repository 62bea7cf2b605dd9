"""One rank's part in training: agree on the inputs and the plan, then lead or follow."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.dataset.media.digests import PictureChanged
from impasto.engine import jobs
from impasto.engine.device.attention import use_attention
from impasto.engine.device.policy import apply_policy, require_chosen_card
from impasto.engine.device.replan import REPLANNED, after_failure, measure_card
from impasto.engine.distributed.communication import Heartbeat, OutOfStep, from_all, from_one
from impasto.engine.distributed.process_group import ProcessGroup
from impasto.engine.families import family_for
from impasto.engine.link import RunLink
from impasto.engine.main import MOST_SCANS
from impasto.machine.capabilities import Capabilities
from impasto.models.folder import ModelFolder
from impasto.models.lookup import file_notices
from impasto.planning.forecast import as_stored
from impasto.planning.hardware import Hardware
from impasto.planning.plan import VaeRoute
from impasto.planning.planner import DeviceBudget, choose_plan
from impasto.runs.processes.ranks import Rank
from impasto.runs.processes.supervisor import Attempt, AttemptResult, Limits
from impasto.runs.starting.provenance import earlier_split
from impasto.runs.starting.resuming import remaining_workload
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Noted, Reporter

# An allowance for NCCL, which takes its memory beside torch's.
_BUFFERS_GIB = 0.5
# Stands for no limit, since JSON has no infinity.
_PLENTY_GIB = 1e9


def train(
    attempt: Attempt,
    link: RunLink | None,
    pulse: Heartbeat,
    settings: ResolvedSettings,
    model: ModelFolder,
    capabilities: Capabilities,
) -> AttemptResult | None:
    """Only the leader has a `link`, and only the leader can tell that the run has finished."""
    reporter: Reporter = link or SILENT
    require_chosen_card()
    card = measure_card(capabilities, Hardware.in_use(), settings)
    ram, pin = (gib / attempt.rank.local_count for gib in (card.ram_gib, card.pin_gib))
    card = replace(card, vram_gib=card.vram_gib - _BUFFERS_GIB, ram_gib=ram, pin_gib=pin)
    card = weakest(from_all(card), attempt.limits)
    earlier = from_one(earlier_split(link.run) if link else None)
    data = build_training_set(settings, model.spec.bucket_step, reporter, earlier)
    _require_same_inputs(model, data, attempt.rank)
    for notice in (*file_notices(model), *data.notices):
        reporter.notice(notice)
    work = from_one(remaining_workload(link.run, model.spec, settings, data) if link else None)
    assert work is not None
    work = as_stored(work, model)
    plan = choose_plan(work, settings, card, reporter)
    device = apply_policy(card.policy, plan.attention)
    use_attention(plan.attention)
    split = settings.device.sequence_split
    team = ProcessGroup(pulse, device, split if split > 1 else None)
    try:
        if link:
            jobs.train(link, settings, model, data, plan, device, team)
            return AttemptResult(outcome="finished")
        family = family_for(model, settings)
        _, batches, training = jobs.prepare(family, data, plan, device, SILENT, [], team)
        team.follow(training, batches)
        return None
    except PictureChanged as change:
        if attempt.number >= MOST_SCANS:
            raise
        said = f"{change.cause} The pictures are read again."
        return AttemptResult(outcome="again", cause=said, limits=attempt.limits)
    except (*REPLANNED, OutOfStep) as error:
        cause = error.__cause__ if isinstance(error, OutOfStep) else error
        assert cause is not None
        noted = Noted()
        card = after_failure(cause, work, plan, card, capabilities, noted)
    limits = Limits(
        vram_gib=min(card.vram_gib, _PLENTY_GIB),
        compile=card.policy.compile,
        graphs=card.policy.graphs,
        pin_gib=min(card.pin_gib, _PLENTY_GIB),
    )
    return AttemptResult(
        outcome="again", cause=f"{attempt.rank}: {noted.notices[-1]}", limits=limits
    )


def weakest(cards: Sequence[DeviceBudget], limits: Limits) -> DeviceBudget:
    """What all of them can do, so that every rank comes to the same plan."""
    card = functools.reduce(_weaker, cards)
    if not (card.policy.dtypes and card.policy.attention):
        raise Refused(
            "These GPUs have no number type or attention kernel in common.",
            "Name GPUs that are more alike.",
        )
    return replace(
        card,
        policy=replace(
            card.policy,
            compile=card.policy.compile and limits.compile,
            graphs=card.policy.graphs and limits.graphs,
        ),
        vram_gib=card.vram_gib if limits.vram_gib is None else min(card.vram_gib, limits.vram_gib),
        pin_gib=card.pin_gib if limits.pin_gib is None else min(card.pin_gib, limits.pin_gib),
    )


def _weaker(first: DeviceBudget, second: DeviceBudget) -> DeviceBudget:
    one, other = first.policy, second.policy
    return replace(
        first,
        policy=replace(
            one,
            dtypes=tuple(dtype for dtype in one.dtypes if dtype in other.dtypes),
            attention=tuple(kernel for kernel in one.attention if kernel in other.attention),
            cudnn=one.cudnn and other.cudnn,
            graphs=one.graphs and other.graphs,
            compile=one.compile and other.compile,
        ),
        vram_gib=min(first.vram_gib, second.vram_gib),
        ram_gib=min(first.ram_gib, second.ram_gib),
        pin_gib=min(first.pin_gib, second.pin_gib),
        dedicated_gib=min(first.dedicated_gib, second.dedicated_gib),
        vae=max(first.vae, second.vae, key=get_args(VaeRoute).index),
        products=tuple(kind for kind in first.products if kind in second.products),
    )


def _require_same_inputs(model: ModelFolder, data: TrainingSet, rank: Rank) -> None:
    own = {"model": model.spec.full_name, "pictures and captions": data.fingerprint}
    # Hashing takes a while, and the ranks of one machine read the very same files.
    if rank.count > rank.local_count:
        components = model.spec.components
        denoisers = tuple(components.experts.values()) or (components.denoiser,)
        own["model weights"] = model.fingerprint(denoisers)
    found = from_all(own)
    for number, inputs in enumerate(found):
        for what in (what for what in inputs if inputs[what] != found[0][what]):
            raise Refused(
                f"Rank {number} does not see the same {what} as rank 0.",
                "Put the same files in the same place on every machine.",
            )
