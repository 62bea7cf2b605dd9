"""Chooses the fastest plan that fits a card. It never touches resolution, rank or batch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from impasto.models.specs import FamilySpec
from impasto.planning import footprint
from impasto.planning.footprint import Speeds, Workload
from impasto.planning.plan import Plan, VaeRoute, WeightType
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import MemorySettings, Settings
from impasto_backends.policy import Dtype, Policy
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

Option = TypeVar("Option")
_SHARES = [step / 20 for step in range(21)]
# A plan that changes the numbers must be this much faster than an exact one to be preferred.
_PRICE_OF_ROUNDING = 1.2
# The cosine between each mode's adapter gradients and the exact ones, on the model where it is
# lower: see docs/performance.md.
_FAITHFULNESS: dict[tuple[WeightType, bool], float] = {
    ("full", False): 1,
    ("int8", False): 0.998,
    ("fp8", False): 0.984,
    ("fp8", True): 0.976,
    ("int8", True): 0.970,
    ("nf4", False): 0.821,
}
_FAITHFUL_ENOUGH = 0.98
_UNPINNED = {"memory": MemorySettings()}


@dataclass(frozen=True, kw_only=True)
class DeviceBudget:
    policy: Policy
    # What the run may use, with the margins already taken off.
    vram_gib: float
    ram_gib: float
    speeds: Speeds = Speeds()  # noqa: RUF009
    # The weight types whose 8-bit products work, and are faster.
    products: tuple[WeightType, ...] = ()
    # The most RAM that the driver will pin.
    pin_gib: float = math.inf
    # Integrated graphics take what they use beyond this from the RAM.
    dedicated_gib: float = math.inf
    vae: VaeRoute = "usual"


class DoesNotFit(Refused):
    pass


def choose_plan(
    work: Workload, settings: Settings, card: DeviceBudget, reporter: Reporter = SILENT
) -> Plan:
    """What the user has set is kept, unless the device lacks it."""
    plans = list(_candidates(work, settings, card, reporter))
    fitting = [plan for plan in plans if fits(work, plan, card)]
    if not fitting:
        unpinned = _candidates(work, settings.model_copy(update=_UNPINNED), card, SILENT)
        raise _what_would_fit(work, plans, card, any(fits(work, each, card) for each in unpinned))
    plan = min(fitting, key=lambda plan: _rank(work, plan, card))
    if _FAITHFULNESS[plan.weights, plan.products] < _FAITHFUL_ENOUGH:
        mode = f"{plan.weights} weights" + (" and 8-bit products" if plan.products else "")
        is_asked_for = settings.memory.weights or settings.memory.products
        why = "you set them" if is_asked_for else "nothing more exact fits"
        reporter.notice(f"The run uses {mode}, since {why}. They make the gradients less exact.")
    return plan


def leanest_plan(work: Workload, settings: Settings, card: DeviceBudget) -> Plan:
    return _leanest(work, list(_candidates(work, settings, card, SILENT)), card)


def fits(work: Workload, plan: Plan, card: DeviceBudget) -> bool:
    ram = ram_needed_gib(work, plan, card)
    has_ram = ram <= max(card.ram_gib, footprint.ENGINE_RAM_GIB)
    return has_ram and footprint.vram_gib(work, plan) <= card.vram_gib


def ram_needed_gib(work: Workload, plan: Plan, card: DeviceBudget) -> float:
    borrowed = max(0, footprint.vram_gib(work, plan) - card.dedicated_gib)
    return footprint.ram_gib(work, plan) + borrowed


def usable_dtypes(
    spec: FamilySpec, is_full: bool, asked: Dtype | None, policy: Policy
) -> list[Dtype]:
    """List the number types that a run could use, starting with the one that it will."""
    # fp16 has too small a range to hold weights that are being trained.
    shuns_fp16 = is_full or (spec.overflows_fp16 and not asked)
    dtypes = [dtype for dtype in policy.dtypes if dtype != "fp16" or not shuns_fp16]
    return sorted(dtypes, key=lambda dtype: dtype != asked)


def is_less_faithful(plan: Plan, other: Plan) -> bool:
    """Whether its gradients are worse by enough to matter."""
    faithfulness = _FAITHFULNESS[plan.weights, plan.products]
    return faithfulness < min(_FAITHFUL_ENOUGH, _FAITHFULNESS[other.weights, other.products])


def _rank(work: Workload, plan: Plan, card: DeviceBudget) -> tuple[float, bool, float, float]:
    faithfulness = _FAITHFULNESS[plan.weights, plan.products]
    price = 1 if plan.weights == "full" else _PRICE_OF_ROUNDING
    seconds = footprint.seconds(work, plan, card.speeds)
    # A run that has begun keeps its numerics where it can, so that its losses stay comparable.
    is_change = work.weights_so_far not in (None, (plan.weights, plan.products))
    return max(0, _FAITHFUL_ENOUGH - faithfulness), is_change, price * seconds, -faithfulness


def _candidates(
    work: Workload, settings: Settings, card: DeviceBudget, reporter: Reporter
) -> Iterator[Plan]:
    memory, policy = settings.memory, card.policy

    def working(key: str, asked: Option | None, options: Sequence[Option]) -> Sequence[Option]:
        if asked is not None and asked not in options:
            reporter.notice(f"{key} = {str(asked).lower()} does not work here, and is ignored.")
        return [asked] if asked is not None and asked in options else options

    def switch(is_possible: bool) -> tuple[bool, ...]:
        return (True, False) if is_possible else (False,)

    # Ranks that talk in the middle of a pass run it plainly.
    if work.shards > 1 or work.split > 1:
        policy = replace(policy, graphs=False, compile=False)
    can_compile = policy.compile and work.spec.footprint.compile_seconds is not None
    graph = working("memory.graph", memory.graph, switch(policy.graphs))[0]
    dtypes = usable_dtypes(work.spec, work.is_full, settings.train.precision, policy)
    base = Plan(
        precision=working("train.precision", settings.train.precision, dtypes)[0],
        attention=working("memory.attention", memory.attention, policy.attention)[0],
        recompute=0,
        graph=graph,
        overlap=memory.overlap is not False,
        vae="cpu" if memory.vae_on_cpu else card.vae,
    )
    vae_room = card.ram_gib - footprint.ENGINE_RAM_GIB if base.vae == "cpu" else card.vram_gib
    base = replace(
        base,
        stream_text=footprint.text_gib(work, base) > card.vram_gib,
        tile_autoencoder=footprint.autoencoder_gib(work, base) > vae_room,
    )
    # Only there is the card's memory apart from the RAM.
    has_own_memory = policy.device in ("cuda", "xpu")
    streams = _SHARES if has_own_memory and work.shards == 1 else [0.0]
    shares = [(share, 0.0) for share in _SHARES] + [(1.0, share) for share in streams]
    shares = [
        (_unless_set(memory.recompute, recompute), _unless_set(memory.stream, stream))
        for recompute, stream in shares
    ]
    for (weights, products), compiles, (recompute, stream), offload in itertools.product(
        [("full", False)] if work.is_full else _modes(settings, card, reporter),
        working("memory.compile", memory.compile, switch(can_compile)),
        dict.fromkeys(shares),
        working("memory.offload", memory.offload, switch(has_own_memory)[::-1]),
    ):
        plan = replace(
            base,
            weights=weights,
            products=products,
            compile=compiles,
            recompute=recompute,
            stream=stream,
            offload=offload,
        )
        if (stream or offload) and not (
            plan.overlap and footprint.held_in_ram_gib(work, plan) <= card.pin_gib
        ):
            # A copy from memory that is not pinned cannot be captured.
            plan = replace(plan, overlap=False, graph=False)
        yield plan


def _modes(
    settings: Settings, card: DeviceBudget, reporter: Reporter
) -> list[tuple[WeightType, bool]]:
    memory = settings.memory
    if memory.products and memory.weights in ("full", "nf4"):
        raise BadSetting(
            "memory.products",
            f"memory.products cannot be on with {memory.weights} weights.",
            "Set memory.weights to int8 or fp8, or leave it to Impasto.",
        )
    modes = [(w, p) for w, p in _FAITHFULNESS if not p or w in card.products]
    # Apple's GPUs cannot even store fp8.
    modes = [mode for mode in modes if mode[0] != "fp8" or card.policy.device != "mps"]
    for key, place, asked in (("weights", 0, memory.weights), ("products", 1, memory.products)):
        if wanted := [mode for mode in modes if asked in (None, mode[place])]:
            modes = wanted
        else:
            reporter.notice(
                f"memory.{key} = {str(asked).lower()} does not work here, and is ignored."
            )
    return modes


def _unless_set(asked: float | None, share: float) -> float:
    return share if asked is None else asked


def _leanest(work: Workload, plans: Sequence[Plan], card: DeviceBudget) -> Plan:
    within_ram = [p for p in plans if fits(work, p, replace(card, vram_gib=math.inf))]
    return min(within_ram or plans, key=lambda plan: footprint.vram_gib(work, plan))


def _what_would_fit(
    work: Workload, plans: Sequence[Plan], card: DeviceBudget, would_fit_unpinned: bool
) -> DoesNotFit:
    def would_fit(smaller: Workload, on: DeviceBudget = card) -> bool:
        return any(fits(smaller, plan, on) for plan in plans)

    remedies = []
    sizes = range(work.batch_size - 1, 0, -1)
    if size := next((n for n in sizes if would_fit(replace(work, batch_size=n))), None):
        remedies.append(f"train.batch_size = {size} (train.accumulation makes up for it)")
    sides = range(math.isqrt(work.pixels) // 128 * 128, 255, -128)
    if side := next((n for n in sides if would_fit(replace(work, pixels=n * n))), None):
        remedies.append(f"data.resolution = {side}")
    lengths = range(work.frames - 1, 1, -1) if work.spec.frame_step else ()
    if length := next((n for n in lengths if would_fit(replace(work, frames=n))), None):
        remedies.append(f"data.frames = {(length - 1) * (work.spec.frame_step or 1) + 1}")
    if work.is_full and work.state_bytes > 1 and would_fit(replace(work, state_bytes=0)):
        remedies.append("train.optimizer = adafactor and train.accumulation = 1")
    ranks = (rank for rank in (64, 32, 16, 8, 4) if rank < work.rank)
    if rank := next((n for n in ranks if would_fit(replace(work, rank=n))), None):
        remedies.append(f"adapter.rank = {rank}")
    roomy = [p for p in plans if footprint.vram_gib(work, p) <= card.vram_gib]
    if roomy:
        least = min(ram_needed_gib(work, plan, card) for plan in roomy)
        short = f"{least:.1f} GiB of RAM, and {card.ram_gib:.1f} GiB are free"
        remedies.append(f"{math.ceil(least)} GiB of free RAM")
    else:
        least = footprint.vram_gib(work, _leanest(work, plans, card))
        short = f"{least:.1f} GiB of the card, and the run may use {card.vram_gib:.1f}"
        remedies.append(f"a card that has {math.ceil(least + 1)} GiB")
    remedies += ["the memory settings left to Impasto"] if would_fit_unpinned else []
    return DoesNotFit(
        f"With these settings {work.spec.title} needs at least {short}.",
        f"It would fit with {', or with '.join(remedies)}.",
    )
