"""One rank's part in training: agree on the inputs and the plan, then lead or follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar, get_args

from impasto.dataset.examples.training_set import build_training_set
from impasto.dataset.media.digests import PictureChanged
from impasto.engine import jobs
from impasto.engine.device.attention import use_attention
from impasto.engine.device.policy import apply_policy
from impasto.engine.device.replan import REPLANNED, budget_after_failure
from impasto.engine.distributed.communication import Heartbeat, OutOfStep, from_all, from_leader
from impasto.engine.distributed.process_group import ProcessGroup
from impasto.engine.families import family_for
from impasto.engine.link import RunLink
from impasto.engine.process import MOST_SCANS, MeasuredDevice
from impasto.models.folder import ModelFolder
from impasto.planning.forecast import with_stored_dtypes
from impasto.planning.plan import VaeRoute
from impasto.planning.planner import DeviceBudget, choose_plan
from impasto.runs.events import Ended
from impasto.runs.folder import RunFolder
from impasto.runs.processes.ranks import Rank
from impasto.runs.processes.supervisor import Attempt, AttemptResult, Limits, Retry
from impasto.runs.starting.provenance import earlier_split
from impasto.runs.starting.resuming import remaining_workload
from impasto.settings.resolved import ResolvedSettings
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Noted, Reporter

T = TypeVar("T")
# VRAM reserved for NCCL, which allocates outside torch's allocator.
_BUFFERS_GIB = 0.5


def train(
    attempt: Attempt,
    link: RunLink | None,
    heartbeat: Heartbeat,
    settings: ResolvedSettings,
    model: ModelFolder,
    measured: MeasuredDevice,
) -> AttemptResult | None:
    """Train on one plan. Only the leader has a `link`, and can tell that the run has finished."""
    reporter: Reporter = link or SILENT
    rank, run = attempt.rank, RunFolder(attempt.run)
    budget = _weakest(from_all(_own_share(measured.budget, rank)), attempt.limits)
    earlier = from_leader(lambda: earlier_split(run))
    data = build_training_set(
        settings, model.spec.bucket_step, reporter, earlier, lengths=model.spec.clip_lengths
    )
    require_same_inputs(from_all(describe_inputs(model, data.fingerprint, rank)))
    for notice in data.notices:
        reporter.notice(notice)
    workload = from_leader(lambda: remaining_workload(run, model.spec, settings, data))
    workload = with_stored_dtypes(workload, model)
    plan = choose_plan(workload, settings, budget, reporter)
    device = apply_policy(budget.policy, plan.attention)
    use_attention(plan.attention)
    split = settings.device.sequence_split
    group = ProcessGroup(heartbeat, device, split if split > 1 else None)
    try:
        if link:
            jobs.train(link, settings, model, data, plan, device, group)
            return Ended(outcome="finished")
        family = family_for(model, settings)
        _, batches, trainer = jobs.prepare(family, data, plan, device, SILENT, 0, group)
        group.follow(trainer, batches)
        return None
    except PictureChanged as change:
        if attempt.number >= MOST_SCANS:
            raise
        return Retry(reason=f"{change.cause} The pictures are read again.", limits=attempt.limits)
    except (*REPLANNED, OutOfStep) as error:
        cause, noted = error.__cause__ if isinstance(error, OutOfStep) else error, Noted()
        assert cause is not None
        budget = budget_after_failure(cause, workload, plan, budget, measured.capabilities, noted)
    limits = Limits(
        vram_gib=budget.vram_gib,
        pin_gib=budget.pin_gib,
        compile=budget.policy.compile,
        graphs=budget.policy.graphs,
    )
    return Retry(reason=f"{rank}: {noted.notices[-1]}", limits=limits)


def describe_inputs(model: ModelFolder, data_fingerprint: str, rank: Rank) -> dict[str, str]:
    """Return what the ranks must agree on, keyed by the words for it in an error message."""
    inputs = {"model": model.spec.full_name, "pictures and captions": data_fingerprint}
    # Hashing takes a while, and the ranks of one machine read the very same files.
    if rank.count > rank.local_count:
        inputs["model weights"] = model.fingerprint(tuple(model.spec.components.denoisers))
    return inputs


def require_same_inputs(by_rank: Sequence[Mapping[str, str]]) -> None:
    for number, inputs in enumerate(by_rank):
        if differing := [what for what in inputs if inputs[what] != by_rank[0][what]]:
            raise Refused(
                f"Rank {number} does not see the same {differing[0]} as rank 0.",
                "Put the same files in the same place on every machine.",
            )


def _own_share(budget: DeviceBudget, rank: Rank) -> DeviceBudget:
    ram, pin = (gib / rank.local_count for gib in (budget.ram_gib, budget.pin_gib))
    return replace(budget, vram_gib=budget.vram_gib - _BUFFERS_GIB, ram_gib=ram, pin_gib=pin)


def _weakest(budgets: Sequence[DeviceBudget], limits: Limits) -> DeviceBudget:
    """Return what all the GPUs can do, so that every rank comes to the same plan."""
    policies = [budget.policy for budget in budgets]
    policy = replace(
        policies[0],
        dtypes=_in_common(each.dtypes for each in policies),
        attention=_in_common(each.attention for each in policies),
        cudnn=all(each.cudnn for each in policies),
        graphs=limits.graphs and all(each.graphs for each in policies),
        compile=limits.compile and all(each.compile for each in policies),
    )
    if not (policy.dtypes and policy.attention):
        raise Refused(
            "These GPUs have no number type or attention kernel in common.",
            "Name GPUs that are more alike.",
        )
    return replace(
        budgets[0],
        policy=policy,
        vram_gib=min(limits.vram_gib, *(each.vram_gib for each in budgets)),
        pin_gib=min(limits.pin_gib, *(each.pin_gib for each in budgets)),
        ram_gib=min(each.ram_gib for each in budgets),
        dedicated_gib=min(each.dedicated_gib for each in budgets),
        vae=max((each.vae for each in budgets), key=get_args(VaeRoute).index),
        products=_in_common(each.products for each in budgets),
    )


def _in_common(choices: Iterable[Sequence[T]]) -> tuple[T, ...]:
    first, *others = choices
    return tuple(each for each in first if all(each in other for other in others))
