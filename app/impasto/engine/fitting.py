"""Plans for the card as it is now, and plans again when that was not enough."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch._dynamo.exc import TorchDynamoException

from impasto.catalog import footprint
from impasto.catalog.footprint import Work
from impasto.catalog.plan import Plan, WeightType
from impasto.catalog.planner import Card, choose_plan
from impasto.engine.apply_policy import DTYPES, apply_policy, cap_memory
from impasto.engine.loading import release_memory
from impasto.engine.memory.attention import use_attention
from impasto.engine.memory.checks import measure_speeds
from impasto.engine.memory.host import CannotPin
from impasto.engine.memory.shortage import is_shortage
from impasto.runs.planning import MARGIN_GIB, free_ram_gib, usable_gib
from impasto.settings.model import Settings
from impasto_backends.policy import Policy
from impasto_common.progress import Reporter

_STEP_DOWN = 0.9


def measure_card(policy: Policy, products: tuple[WeightType, ...], settings: Settings) -> Card:
    device = apply_policy(policy)
    speeds, ram = measure_speeds(device, DTYPES[policy.dtypes[0]]), free_ram_gib()
    release_memory(device)
    allowed = cap_memory(device, settings.device.memory_gib, settings.device.memory_fraction)
    if allowed is None:
        # There is swap behind it, and a run that is slow is better than one that is refused.
        vram = float("inf")
    elif device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        # The driver has had its part of the margin by now.
        vram = min(usable_gib(settings, total, free - MARGIN_GIB / 2), allowed / 2**30)
    else:
        vram = allowed / 2**30 - MARGIN_GIB
    return Card(policy=policy, vram_gib=vram, ram_gib=ram, speeds=speeds, products=products)


def run_fitted(
    task: Callable[[Plan, torch.device], None],
    work: Work,
    settings: Settings,
    card: Card,
    reporter: Reporter,
) -> None:
    """`task` must be able to go on from where a failure left it."""
    while True:
        plan = choose_plan(work, settings, card, reporter)
        device = apply_policy(card.policy, plan.attention)
        use_attention(plan.attention)
        try:
            return task(plan, device)
        except (CannotPin, RuntimeError) as error:
            card = after_failure(error, footprint.vram_gib(work, plan), card, reporter)
        work = replace(work, weights_so_far=(plan.weights, plan.products))
        release_memory(device)


def after_failure(error: BaseException, planned_gib: float, card: Card, reporter: Reporter) -> Card:
    """The card to plan for next. Raises `error` if no other plan would help."""
    if isinstance(error, CannotPin):
        reporter.notice("The driver would not pin that much RAM, so streaming will be slower.")
        return replace(card, pins_memory=False)
    if is_shortage(error):
        reporter.notice("The card ran out of memory. The run goes on with a leaner plan.")
        return replace(card, vram_gib=min(_STEP_DOWN * planned_gib, planned_gib - 0.2))
    if isinstance(error, TorchDynamoException) and card.policy.compile:
        reason = str(error).strip().partition("\n")[0]
        reporter.notice(f"Compiling failed, so steps will be slower: {reason}")
        return replace(card, policy=replace(card.policy, compile=False))
    raise error
