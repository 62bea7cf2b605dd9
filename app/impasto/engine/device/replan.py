"""Plans for the GPU's free memory, and plans again after an OOM, a spill, a fault or a trial."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import psutil
import torch
from torch._dynamo.exc import TorchDynamoException

from impasto.engine.device.attention import use_attention
from impasto.engine.device.host_memory import CannotPin
from impasto.engine.device.oom import Replan, SpillWatch, is_oom
from impasto.engine.device.policy import apply_policy, cap_memory
from impasto.engine.loading.loader import release_memory
from impasto.engine.training.warm_up import ReplayDiffers
from impasto.machine.capabilities import Capabilities
from impasto.machine.cosine_cache import CosineCache
from impasto.models.folder import ModelFolder
from impasto.planning import footprint
from impasto.planning.footprint import Workload
from impasto.planning.hardware import MARGIN_GIB, Hardware, free_ram_gib, usable_gib
from impasto.planning.plan import Mode, Plan
from impasto.planning.planner import DeviceBudget, DoesNotFit, choose_plan, inexact_notice
from impasto.runs.events import Slowdown
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.schema import Settings
from impasto_system.progress import Reporter

# The errors that another plan may fix.
REPLANNED = CannotPin, ReplayDiffers, RuntimeError
_STEP_DOWN = 0.9
_MOST_REPLANS_FOR_SPILLS = 2


def measure_device(
    capabilities: Capabilities, hardware: Hardware, settings: Settings
) -> DeviceBudget:
    """Measure the free memory of the device that this process has activated."""
    policy = capabilities.policy
    device = apply_policy(policy)
    release_memory(device)
    allowed = cap_memory(device, settings.device.memory_gib, settings.device.memory_fraction)
    if allowed is None:
        # On the CPU the system can swap, and a slow run is better than a refused one.
        vram = float("inf")
    elif device.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        # On Windows, AMD's runtime counts no other program's memory as used.
        free = min(free, total - hardware.used_vram_gib())
        # The driver has already taken its half of the margin.
        vram = min(usable_gib(settings, total, free - MARGIN_GIB / 2), allowed / 2**30)
    else:
        vram = allowed / 2**30 - MARGIN_GIB
    # A plan's RAM estimate includes Python and torch, which are already loaded, so add them back.
    own = min(psutil.Process().memory_info().rss / 2**30, footprint.ENGINE_RAM_GIB)
    budget = hardware.budget(policy, settings, vram, free_ram_gib() + own)
    return replace(
        budget, speeds=capabilities.speeds, products=capabilities.products, vae=capabilities.vae
    )


class Replanner:
    """Runs a task with the best plan, and with a leaner one after OOM, a spill or a fault."""

    def __init__(
        self,
        budget: DeviceBudget,
        capabilities: Capabilities,
        hardware: Hardware,
        settings: ResolvedSettings,
        reporter: Reporter,
        model: ModelFolder | None = None,
    ) -> None:
        self._budget, self._capabilities, self._hardware = budget, capabilities, hardware
        self._settings, self._reporter = settings, reporter
        self._replans_left, self._watches_spills = _MOST_REPLANS_FOR_SPILLS, True
        self._has_stepped, self._cosines = False, None
        if model and capabilities.cache:
            self._cosines = CosineCache.of(capabilities.cache, model, settings)
            self._budget = replace(budget, cosines=self._cosines.read())

    def run(self, task: Callable[[Plan, torch.device], None], workload: Workload) -> None:
        """Run a task, and rerun it with a new plan after a failure. The task must be resumable."""
        while True:
            self._workload = workload
            self._budget = self._capabilities.confirm(
                self._budget, workload, self._settings, self._reporter
            )
            self._plan = plan = choose_plan(workload, self._settings, self._budget, self._reporter)
            batch = footprint.batch_seconds(workload, plan, self._budget.speeds)
            seconds = self._settings.train.accumulation * batch
            self._watch = SpillWatch(seconds, self._hardware.shared_gib)
            device = apply_policy(self._budget.policy, plan.attention)
            use_attention(plan.attention)
            try:
                return task(plan, device)
            except Replan:
                pass
            except REPLANNED as error:
                self._budget = budget_after_failure(
                    error, workload, plan, self._budget, self._capabilities, self._reporter
                )
            if self._has_stepped:
                workload = replace(workload, weights_so_far=plan.mode)
            release_memory(device)

    def after_trial(self, cosines: Mapping[Mode, float]) -> None:
        """Raise Replan if the plan's mode has proved unfaithful, and a better one fits."""
        if self._cosines:
            self._cosines.keep(cosines)
        mode, was_announced = self._plan.mode, self._budget.shortfall(self._plan.mode) > 0
        self._budget = replace(self._budget, cosines={**self._budget.cosines, **cosines})
        if not (mode in cosines and self._budget.shortfall(mode)):
            return
        best = choose_plan(self._workload, self._settings, self._budget)
        if best.mode != mode:
            self._reporter.notice(
                f"On this model, the plan's gradients have a cosine of only {cosines[mode]:.3f} to "
                "the exact ones. The run goes on with a more exact plan."
            )
            raise Replan
        if not was_announced:
            self._reporter.notice(inexact_notice(self._workload, best, self._settings))

    def after_step(self, seconds: float) -> None:
        """Raise Replan if the run crawls because it spills, and a leaner plan would do."""
        self._has_stepped = True
        if not (self._watches_spills and (spilled := self._watch.spilled_gib(seconds))):
            return
        said = f"The run is slow, since Windows has moved {spilled:.1f} GiB of it off the card."
        room = footprint.vram_gib(self._workload, self._plan) - spilled - MARGIN_GIB / 2
        smaller = replace(self._budget, vram_gib=room)
        if self._replans_left and self._has_faithful_plan(smaller):
            self._reporter.notice(f"{said} It goes on with a leaner plan.")
            self._budget, self._replans_left = smaller, self._replans_left - 1
            raise Replan
        self._watches_spills = False
        self._reporter.notice(f"{said} Close other programs that use the card, such as a browser.")

    def _has_faithful_plan(self, budget: DeviceBudget) -> bool:
        try:
            leaner = choose_plan(self._workload, self._settings, budget)
        except DoesNotFit:
            return False
        return budget.shortfall(leaner.mode) <= budget.shortfall(self._plan.mode)


def budget_after_failure(
    error: BaseException,
    workload: Workload,
    plan: Plan,
    budget: DeviceBudget,
    capabilities: Capabilities,
    reporter: Reporter,
) -> DeviceBudget:
    """Return the budget to plan for next. Raise `error` if no other plan would help."""
    if isinstance(error, CannotPin):
        most = min(error.pinned_gib, footprint.held_in_ram_gib(workload, plan))
        reporter.notice(
            f"The driver pinned only {error.pinned_gib:.1f} GiB of RAM, so the run is planned anew."
        )
        return replace(budget, pin_gib=_STEP_DOWN * most)
    if isinstance(error, ReplayDiffers):
        reporter.notice(Slowdown(f"Not using graph capture, so steps will be slower. {error}"))
        capabilities.distrust_graphs(workload.spec, str(error))
        return replace(budget, policy=replace(budget.policy, graphs=False))
    if is_oom(error):
        reporter.notice("The card ran out of memory. The run goes on with a leaner plan.")
        planned_gib = footprint.vram_gib(workload, plan)
        return replace(budget, vram_gib=min(_STEP_DOWN * planned_gib, planned_gib - 0.2))
    if isinstance(error, TorchDynamoException) and budget.policy.compile:
        reason = str(error).strip().partition("\n")[0]
        reporter.notice(Slowdown(f"Compiling failed, so steps will be slower: {reason}"))
        return replace(budget, policy=replace(budget.policy, compile=False))
    raise error
