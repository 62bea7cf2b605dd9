"""Plans for the card as it is now, and plans again when that was not enough."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import psutil
import torch
from torch._dynamo.exc import TorchDynamoException

from impasto.engine.device.attention import use_attention
from impasto.engine.device.host_memory import CannotPin
from impasto.engine.device.oom import Replan, SpillWatch, is_oom
from impasto.engine.device.policy import DTYPES, apply_policy, cap_memory
from impasto.engine.loading.loader import release_memory
from impasto.engine.probe.speed import measure_speeds
from impasto.engine.training.warm_up import ReplayDiffers
from impasto.machine.capabilities import Capabilities
from impasto.planning import footprint
from impasto.planning.footprint import Workload
from impasto.planning.hardware import MARGIN_GIB, Hardware, free_ram_gib, usable_gib
from impasto.planning.plan import Plan
from impasto.planning.planner import (
    DeviceBudget,
    DoesNotFit,
    choose_plan,
    is_less_faithful,
)
from impasto.settings.resolved import (
    ResolvedSettings,
)
from impasto_system.progress import Reporter

# All that another plan may mend.
REPLANNED = CannotPin, ReplayDiffers, RuntimeError
_STEP_DOWN = 0.9
_MOST_SPILLS = 2


def measure_card(
    capabilities: Capabilities, hardware: Hardware, settings: ResolvedSettings
) -> DeviceBudget:
    policy = capabilities.policy
    device = apply_policy(policy)
    speeds = measure_speeds(device, DTYPES[policy.dtypes[0]])
    release_memory(device)
    allowed = cap_memory(device, settings.device.memory_gib, settings.device.memory_fraction)
    if allowed is None:
        # There is swap behind it, and a run that is slow is better than one that is refused.
        vram = float("inf")
    elif device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        # On Windows, AMD's runtime counts no other program's memory as used.
        free = min(free, total - hardware.used_vram_gib())
        # The driver has had its part of the margin by now.
        vram = min(usable_gib(settings, total, free - MARGIN_GIB / 2), allowed / 2**30)
    else:
        vram = allowed / 2**30 - MARGIN_GIB
    # A plan's figure includes Python and torch, which are loaded by now.
    own = min(psutil.Process().memory_info().rss / 2**30, footprint.ENGINE_RAM_GIB)
    card = hardware.card(policy, settings, vram, free_ram_gib() + own)
    return replace(card, speeds=speeds, products=capabilities.products, vae=capabilities.vae)


class Replanner:
    def __init__(
        self,
        card: DeviceBudget,
        capabilities: Capabilities,
        hardware: Hardware,
        settings: ResolvedSettings,
        reporter: Reporter,
    ) -> None:
        self._card, self._capabilities, self._hardware = card, capabilities, hardware
        self._settings, self._reporter = settings, reporter
        self._spills, self._has_stepped = 0, False

    def run(self, task: Callable[[Plan, torch.device], None], work: Workload) -> None:
        """Run a task that is able to go on from where a failure left it."""
        while True:
            self._work = work
            self._plan = plan = choose_plan(work, self._settings, self._card, self._reporter)
            step = replace(work, batches=self._settings.train.accumulation)
            seconds = footprint.seconds(step, replace(plan, compile=False), self._card.speeds)
            self._watch = SpillWatch(seconds, self._hardware.shared_gib)
            device = apply_policy(self._card.policy, plan.attention)
            use_attention(plan.attention)
            try:
                with contextlib.suppress(Replan):
                    return task(plan, device)
            except REPLANNED as error:
                self._card = after_failure(
                    error, work, plan, self._card, self._capabilities, self._reporter
                )
            if self._has_stepped:
                work = replace(work, weights_so_far=(plan.weights, plan.products))
            release_memory(device)

    def after_step(self, seconds: float) -> None:
        """Raise Replan if the run crawls because it spills, and a leaner plan would do."""
        self._has_stepped = True
        if self._spills > _MOST_SPILLS or not (spilled := self._watch.spilled_gib(seconds)):
            return
        self._spills += 1
        said = f"The run is slow, since Windows has moved {spilled:.1f} GiB of it off the card."
        room = footprint.vram_gib(self._work, self._plan) - spilled - MARGIN_GIB / 2
        card = replace(self._card, vram_gib=room)
        with contextlib.suppress(DoesNotFit):
            leaner = choose_plan(self._work, self._settings, card)
            if self._spills <= _MOST_SPILLS and not is_less_faithful(leaner, self._plan):
                self._reporter.notice(f"{said} It goes on with a leaner plan.")
                self._card = card
                raise Replan
        self._spills = _MOST_SPILLS + 1
        self._reporter.notice(f"{said} Close other programs that use the card, such as a browser.")


def after_failure(
    error: BaseException,
    work: Workload,
    plan: Plan,
    card: DeviceBudget,
    capabilities: Capabilities,
    reporter: Reporter,
) -> DeviceBudget:
    """Return the card to plan for next. Raise `error` if no other plan would help."""
    if isinstance(error, CannotPin):
        most = min(error.pinned_gib, footprint.held_in_ram_gib(work, plan))
        reporter.notice(
            f"The driver pinned only {error.pinned_gib:.1f} GiB of RAM, so the run is planned anew."
        )
        return replace(card, pin_gib=_STEP_DOWN * most)
    if isinstance(error, ReplayDiffers):
        reporter.notice(f"Not using graph capture, so steps will be slower. {error}")
        capabilities.distrust_graphs(work.spec, str(error))
        return replace(card, policy=replace(card.policy, graphs=False))
    if is_oom(error):
        reporter.notice("The card ran out of memory. The run goes on with a leaner plan.")
        planned_gib = footprint.vram_gib(work, plan)
        return replace(card, vram_gib=min(_STEP_DOWN * planned_gib, planned_gib - 0.2))
    if isinstance(error, TorchDynamoException) and card.policy.compile:
        reason = str(error).strip().partition("\n")[0]
        reporter.notice(f"Compiling failed, so steps will be slower: {reason}")
        return replace(card, policy=replace(card.policy, compile=False))
    raise error
