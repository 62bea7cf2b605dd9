"""Chooses the fastest plan that fits a GPU. It never touches resolution, rank or batch."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from impasto.models.specs import FamilySpec
from impasto.planning import footprint
from impasto.planning.faithfulness import FAITHFUL_ENOUGH, ROUNDING_ERROR, expected_cosine
from impasto.planning.footprint import Speeds, Workload
from impasto.planning.plan import Mode, Plan, VaeRoute, WeightType
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import MemorySettings, Settings
from impasto_backends.policy import Dtype, Policy
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

Option = TypeVar("Option")
_SHARES = [step / 20 for step in range(21)]
# A quantized plan must be this many times as fast as an exact one to be preferred, and faster
# still in proportion to its rounding error.
_PRICE_OF_ROUNDING, _PRICE_OF_ERROR = 1.15, 5
# A host launches a batch's kernels within this time, so a longer batch needs no graph.
_LAUNCH_SECONDS = 0.4


@dataclass(frozen=True, kw_only=True)
class DeviceBudget:
    """What a device can do, and how much memory a run may take."""

    policy: Policy
    # What the run may use, with the margins already taken off.
    vram_gib: float
    ram_gib: float
    speeds: Speeds = Speeds()  # noqa: RUF009
    # The weight types whose 8-bit matmuls work on this device, and are faster.
    products: tuple[WeightType, ...] = ()
    # The gradient cosines that trials have measured on this model.
    cosines: Mapping[Mode, float] = field(default_factory=dict)
    # The most RAM that the driver will pin.
    pin_gib: float = math.inf
    # An integrated GPU takes any VRAM beyond this from the RAM.
    dedicated_gib: float = math.inf
    vae: VaeRoute = "usual"

    def shortfall(self, mode: Mode) -> float:
        """Return how far a mode's cosine is, or is expected to be, below a faithful one."""
        return max(0, FAITHFUL_ENOUGH - expected_cosine(mode, self.cosines))

    def ram_needed_gib(self, workload: Workload, plan: Plan) -> float:
        borrowed = max(0, footprint.vram_gib(workload, plan) - self.dedicated_gib)
        return footprint.ram_gib(workload, plan) + borrowed

    def has_ram_for(self, workload: Workload, plan: Plan) -> bool:
        return self.ram_needed_gib(workload, plan) <= max(self.ram_gib, footprint.ENGINE_RAM_GIB)

    def fits(self, workload: Workload, plan: Plan) -> bool:
        has_vram = footprint.vram_gib(workload, plan) <= self.vram_gib
        return has_vram and self.has_ram_for(workload, plan)


class DoesNotFit(Refused):
    """No plan fits. The advice lists the changes that would make one fit."""


def choose_plan(
    workload: Workload, settings: Settings, budget: DeviceBudget, reporter: Reporter = SILENT
) -> Plan:
    """Choose the best plan that fits. What the user set is kept, unless the device lacks it."""
    plans = list(_candidates(workload, settings, budget, reporter))
    fitting = [plan for plan in plans if budget.fits(workload, plan)]
    if not fitting:
        raise _what_would_fit(workload, settings, budget, plans)
    shortfalls = {mode: budget.shortfall(mode) for mode in ROUNDING_ERROR}
    plan = min(fitting, key=lambda plan: _cost(workload, plan, budget, shortfalls[plan.mode]))
    plan = replace(plan, cosine=budget.cosines.get(plan.mode))
    if shortfalls[plan.mode]:
        reporter.notice(inexact_notice(workload, plan, settings))
    return plan


def inexact_notice(workload: Workload, plan: Plan, settings: Settings) -> str:
    mode = f"{plan.weights} weights" + (" and 8-bit products" if plan.products else "")
    why = (
        "it began with them" if plan.mode == workload.weights_so_far else "nothing more exact fits"
    )
    why = "you set them" if settings.memory.weights or settings.memory.products else why
    measured = (
        "" if plan.cosine is None else f": their cosine to the exact ones is {plan.cosine:.3f}"
    )
    return f"The run uses {mode}, since {why}. They make the gradients less exact{measured}."


def leanest_plan(workload: Workload, settings: Settings, budget: DeviceBudget) -> Plan:
    """Return the plan that needs the least VRAM, among those that fit the RAM if any do."""
    plans = list(_candidates(workload, settings, budget, SILENT))
    within_ram = [plan for plan in plans if budget.has_ram_for(workload, plan)]
    return min(within_ram or plans, key=lambda plan: footprint.vram_gib(workload, plan))


def usable_dtypes(
    spec: FamilySpec, is_full: bool, asked: Dtype | None, policy: Policy
) -> list[Dtype]:
    """List the dtypes that a run could use, the preferred one first."""
    # fp16 has too small a range to hold weights that are being trained.
    shuns_fp16 = is_full or (spec.overflows_fp16 and not asked)
    dtypes = [dtype for dtype in policy.dtypes if dtype != "fp16" or not shuns_fp16]
    return sorted(dtypes, key=lambda dtype: dtype != asked)


def _cost(
    workload: Workload, plan: Plan, budget: DeviceBudget, shortfall: float
) -> tuple[bool, bool, float, float]:
    error = ROUNDING_ERROR[plan.mode]
    price = _PRICE_OF_ROUNDING + _PRICE_OF_ERROR * error if error else 1
    training = workload.batches * footprint.batch_seconds(workload, plan, budget.speeds)
    seconds = price * training + footprint.compile_seconds(workload, plan)
    # Rounding a quantized file again adds to its error, so speed alone is no reason to.
    rounds_again = bool(workload.quantization) and plan.weights != "full"
    # A run that has begun keeps its numerics where it can, so that its losses stay comparable.
    return plan.mode != workload.weights_so_far, rounds_again, shortfall, seconds


def _candidates(
    workload: Workload, settings: Settings, budget: DeviceBudget, reporter: Reporter
) -> Iterator[Plan]:
    """Yield every plan that the device can run and the settings allow, whether it fits or not."""
    memory, policy = settings.memory, budget.policy

    def allowed(key: str, options: Sequence[Option]) -> Sequence[Option]:
        asked: Option | None = operator.attrgetter(key)(settings)
        if asked is not None and asked not in options:
            reporter.notice(f"{key} = {str(asked).lower()} does not work here, and is ignored.")
        return [asked] if asked is not None and asked in options else options

    # Ranks that communicate during a forward pass cannot use compilation or CUDA graphs.
    is_alone = workload.shards == workload.split == 1
    is_worth_compiling = workload.spec.footprint.compile_seconds is not None
    can_compile = is_alone and policy.compile and is_worth_compiling
    has_own_memory = policy.device in ("cuda", "xpu")
    dtypes = usable_dtypes(workload.spec, workload.is_full, settings.train.precision, policy)
    base = Plan(
        graph=allowed("memory.graph", [True, False] if is_alone and policy.graphs else [False])[0],
        precision=allowed("train.precision", dtypes)[0],
        attention=allowed("memory.attention", policy.attention)[0],
        recompute=0,
        overlap=memory.overlap is not False,
        rotate=settings.train.revision > 2,
        vae="cpu" if memory.vae_on_cpu else budget.vae,
    )
    vae_room = budget.ram_gib - footprint.ENGINE_RAM_GIB if base.vae == "cpu" else budget.vram_gib
    base = replace(
        base,
        stream_text=footprint.text_gib(workload, base) > budget.vram_gib,
        tile_autoencoder=footprint.autoencoder_gib(workload, base) > vae_room,
    )
    modes = [Mode("full")]
    if not workload.is_full:
        modes = _modes(workload, settings, budget)
        kinds = allowed("memory.weights", [mode.weights for mode in modes])
        modes = [mode for mode in modes if mode.weights in kinds]
        eight_bit = allowed("memory.products", [mode.products for mode in modes])
        modes = [mode for mode in modes if mode.products in eight_bit]
    can_swap = has_own_memory and workload.shards == 1
    if memory.stream and not can_swap:
        reporter.notice(f"memory.stream = {memory.stream:g} does not work here, and is ignored.")
    for mode, compiles, (recompute, stream), offload in itertools.product(
        modes,
        allowed("memory.compile", [True, False] if can_compile else [False]),
        _shares(memory, can_swap),
        allowed("memory.offload", [False, True] if has_own_memory else [False]),
    ):
        if offload and stream and recompute < 1 and memory.recompute is None:
            continue
        plan = replace(
            base,
            weights=mode.weights,
            products=mode.products,
            exact_backward=mode.exact_backward,
            compile=compiles,
            recompute=recompute,
            stream=stream,
            offload=offload,
        )
        is_pinned = plan.overlap and footprint.held_in_ram_gib(workload, plan) <= budget.pin_gib
        if (stream or offload) and not is_pinned:
            # A CUDA graph cannot capture a copy from memory that is not pinned.
            plan = replace(plan, overlap=False, graph=False)
        if not _pads_text(workload, plan, budget):
            plan = replace(plan, pad_text=False)
        yield plan
        is_fused = plan.attention != "math" and workload.spec.footprint.attention_share
        if (recompute or stream) and is_fused and not offload:
            yield replace(plan, keep_attention=True)


def _pads_text(workload: Workload, plan: Plan, budget: DeviceBudget) -> bool:
    """Tell whether graphs, which need captions of one length, gain more than their mask costs."""
    # The rows of a batch need one length anyway, and so do the ranks that share one.
    if workload.batch_size > 1 or workload.replicas > 1:
        return True
    if not plan.graph:
        return False
    minds_masks = plan.attention != "cudnn" and workload.spec.footprint.attention_share
    return (
        not minds_masks or footprint.batch_seconds(workload, plan, budget.speeds) < _LAUNCH_SECONDS
    )


def _modes(workload: Workload, settings: Settings, budget: DeviceBudget) -> list[Mode]:
    memory = settings.memory
    if memory.products and memory.weights in ("full", "int6", "nf4"):
        raise BadSetting(
            "memory.products",
            f"memory.products cannot be on with {memory.weights} weights.",
            "Set memory.weights to int8 or fp8, or leave it to Impasto.",
        )

    def is_offered(mode: Mode) -> bool:
        if not mode.products:
            # Apple's GPUs cannot even store fp8.
            return mode.weights != "fp8" or budget.policy.device != "mps"
        if mode.weights not in budget.products:
            return False
        if mode == workload.weights_so_far:
            return True
        if mode.exact_backward and not budget.shortfall(mode._replace(exact_backward=False)):
            return False
        # Before revision 3, int8 matmuls are not rotated, and outliers spoil them.
        return bool(memory.products) or mode.weights != "int8" or settings.train.revision > 2

    return list(filter(is_offered, ROUNDING_ERROR))


def _shares(memory: MemorySettings, can_swap: bool) -> list[tuple[float, float]]:
    """List the shares of the blocks to checkpoint, of those that are not swapped, and to swap."""
    shares = [(share, 0.0) for share in _SHARES]
    if can_swap:
        # A swap that compute hides costs less than recomputing the blocks that it makes room for.
        shares += itertools.product((1.0, 0.5, 0.0), _SHARES[1:])
    if memory.recompute is not None:
        shares = [(memory.recompute, stream) for _, stream in shares]
    if memory.stream is not None and can_swap:
        shares = [(recompute, memory.stream) for recompute, _ in shares]
    return list(dict.fromkeys(shares))


def _what_would_fit(
    workload: Workload, settings: Settings, budget: DeviceBudget, plans: Sequence[Plan]
) -> DoesNotFit:
    def would_fit(**less: Any) -> bool:
        smaller = replace(workload, **less)
        return any(budget.fits(smaller, plan) for plan in plans)

    changes = []
    sizes = range(workload.batch_size - 1, 0, -1)
    if size := next((n for n in sizes if would_fit(batch_size=n)), None):
        changes.append(f"train.batch_size = {size} (train.accumulation makes up for it)")
    sides = range(math.isqrt(workload.pixels) // 128 * 128, 255, -128)
    if side := next((n for n in sides if would_fit(pixels=n * n)), None):
        changes.append(f"data.resolution = {side}")
    lengths = range(workload.frames - 1, 1, -1) if workload.spec.frame_step else ()
    if length := next((n for n in lengths if would_fit(frames=n)), None):
        changes.append(f"data.frames = {workload.spec.clip_lengths.frames(length)}")
    if workload.is_full and workload.state_bytes > 1 and would_fit(state_bytes=0):
        changes.append("train.optimizer = adafactor and train.accumulation = 1")
    ranks = (rank for rank in (64, 32, 16, 8, 4) if rank < workload.rank)
    if rank := next((n for n in ranks if would_fit(rank=n)), None):
        changes.append(f"adapter.rank = {rank}")
    roomy = [p for p in plans if footprint.vram_gib(workload, p) <= budget.vram_gib]
    if roomy:
        least = min(budget.ram_needed_gib(workload, plan) for plan in roomy)
        short = f"{least:.1f} GiB of RAM, and {budget.ram_gib:.1f} GiB are free"
        changes.append(f"{math.ceil(least)} GiB of free RAM")
    else:
        least = footprint.vram_gib(workload, leanest_plan(workload, settings, budget))
        short = f"{least:.1f} GiB of the card, and the run may use {budget.vram_gib:.1f}"
        changes.append(f"a card that has {math.ceil(least + 1)} GiB")
    automatic = settings.model_copy(update={"memory": MemorySettings()})
    if any(budget.fits(workload, p) for p in _candidates(workload, automatic, budget, SILENT)):
        changes.append("the memory settings left to Impasto")
    return DoesNotFit(
        f"With these settings {workload.spec.title} needs at least {short}.",
        f"It would fit with {', or with '.join(changes)}.",
    )
