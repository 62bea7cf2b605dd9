"""Plans a run before it starts: with no weights, no pictures and no torch."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from impasto.adapters.targets import extra_kinds
from impasto.dataset.examples.training_set import Example, TrainingSet
from impasto.models.folder import ModelFolder
from impasto.models.lookup import needs_download, sketch_model
from impasto.models.specs import FamilySpec
from impasto.planning import footprint
from impasto.planning.adapter_layers import adapter_size, convolution_weights
from impasto.planning.footprint import Packed, Workload
from impasto.planning.frozen_loras import frozen_weights
from impasto.planning.hardware import MARGIN_GIB, Hardware, free_ram_gib, usable_gib
from impasto.planning.optimizers import scratch_bytes, state_bytes
from impasto.planning.plan import Plan
from impasto.planning.planner import DoesNotFit, choose_plan, leanest_plan
from impasto.planning.speed_records import read_record
from impasto.settings.resolved import RecipeSettings
from impasto.settings.schema import TrainSettings
from impasto_backends.registry import get_backend
from impasto_installers.machine import Machine
from impasto_system.progress import Noted

_USUAL_STEPS = 1500
_SMALL_DTYPES = ("fp8", "float16", "bfloat16")


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The plan that a run is likely to get, and the memory that it will take."""

    plan: Plan
    vram_gib: float
    ram_gib: float
    has_card: bool
    # The device's name. None for a card that is not in this machine.
    device: str | None = None
    # Why nothing fits. The plan is then the leanest.
    problem: DoesNotFit | None
    # The notices that the run would give, such as that quantization makes it less exact.
    notices: tuple[str, ...] = ()


class ExampleSize(NamedTuple):
    pixels: int
    # Latent frames. Each picture that an edit is made from adds one.
    frames: int

    @classmethod
    def of(cls, spec: FamilySpec, pixels: int, frames: int | None, sources: int) -> Self:
        added = sources if spec.source and spec.source.kind == "before" else 0
        return cls(pixels, spec.clip_lengths.latents(frames or 1) + added)


def example_size(spec: FamilySpec, example: Example) -> ExampleSize:
    pixels = math.prod(example.framing.bucket)
    return ExampleSize.of(spec, pixels, example.frames, len(example.source_digests))


def describe_workload(
    spec: FamilySpec, settings: RecipeSettings, data: TrainingSet | None = None
) -> Workload:
    train, rank = settings.train, settings.adapter.rank
    pixels, frames = _largest_example(spec, settings, data)
    is_full = train.method == "full"
    shards = settings.device.count if is_full else 1
    return Workload(
        spec=spec.with_idle_layers() if is_full else spec,
        pixels=pixels,
        batch_size=train.batch_size,
        rank=rank,
        batches=(train.steps or _USUAL_STEPS) * train.accumulation,
        frames=frames,
        is_full=is_full,
        scratch_bytes=0 if is_full else scratch_bytes(settings),
        trains_text=train.trains_text,
        adapter_size=adapter_size(settings, spec),
        convolution_weights=convolution_weights(settings, spec),
        has_extra_layers=bool(extra_kinds(spec, settings.adapter)),
        frozen_weights=frozen_weights(settings, spec),
        state_bytes=_bytes_for_full(train, shards) if is_full else state_bytes(train),
        shards=shards,
        split=settings.device.sequence_split,
        replicas=settings.device.replicas,
    )


def with_stored_dtypes(workload: Workload, model: ModelFolder) -> Workload:
    """Add to the workload how the model's files store its weights."""
    denoisers = model.spec.components.denoisers
    counts = [stored_weights(model, name) for name in denoisers]
    weights, size = _packed_size(model, denoisers[0])
    # Experts share layers, so a layer keeps its stored dtype only if all experts agree on it.
    fp8, fp16, bf16 = (
        min(each[kind] / max(each.total() - weights, 1) for each in counts)
        for kind in _SMALL_DTYPES
    )
    # Quantizers begin with the blocks, and often leave the other layers alone.
    whole = model.spec.footprint
    in_blocks = counts[0].total() / (1 + whole.other_weights / max(whole.block_weights, 1))
    texts = [_packed_size(model, name) for name in model.spec.components.text]
    packed = Packed(
        share=min(1, weights / max(in_blocks, 1)),
        itemsize=size / max(weights, 1),
        text_weights=sum(count for count, _ in texts) / 1e6,
        text_megabytes=sum(nbytes for _, nbytes in texts) / 1e6,
    )
    quantization = next(filter(None, map(model.quantization, denoisers)), None)
    return replace(
        workload, quantization=quantization, packed=packed, fp8_share=fp8, half_share=fp16 + bf16
    )


def _packed_size(model: ModelFolder, component: str) -> tuple[int, int]:
    """Count the weights that stay packed, and their bytes. An encoder's head may not be loaded."""
    tensors = [t for name, t in model.packed_tensors(component).items() if "lm_head" not in name]
    return sum(math.prod(each.shape) for each in tensors), sum(each.nbytes for each in tensors)


def stored_weights(model: ModelFolder, component: str) -> Counter[str]:
    """Count a component's weights by dtype. One that is still to be downloaded has none."""
    tensors = model.tensors(component) if model.has_tensors(component) else {}
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        counts["fp8" if tensor.is_fp8 else tensor.dtype] += math.prod(tensor.shape)
    return counts


def _largest_example(
    spec: FamilySpec, settings: RecipeSettings, data: TrainingSet | None
) -> ExampleSize:
    if data:
        return max((example_size(spec, example) for example in data.train), key=math.prod)
    pixels, frames = settings.data.resolution**2, settings.data.frames
    return ExampleSize.of(spec, pixels, frames, most_sources(spec, settings))


def needs_pairs(spec: FamilySpec) -> bool:
    """Tell whether the model cannot train without a "before" for each picture."""
    return bool(spec.source and spec.source.kind == "before" and not spec.source.optional)


def most_sources(spec: FamilySpec, settings: RecipeSettings) -> int:
    """Count the pictures that an edit is made from, as far as the settings alone tell."""
    if settings.train.method == "slider":
        return 0
    counts = (len(folder.reference_folders(folder.path)) for folder in settings.data.folders)
    return max([int(needs_pairs(spec)), *counts])


def _bytes_for_full(train: TrainSettings, shards: int) -> float:
    # Adafactor keeps only a row and a column of each matrix.
    optimizer = 0 if train.optimizer == "adafactor" else state_bytes(train)
    # A sharded model keeps its gradients in any case, and sums them in place.
    return optimizer + (4 if train.accumulation > 1 and shards == 1 else 0)


def require_fit_before_download(
    settings: RecipeSettings, data: Callable[[FamilySpec], TrainingSet]
) -> None:
    """Raise DoesNotFit if the model is still to be downloaded, and could not be trained here."""
    source = settings.model.source
    if not needs_download(source, settings.model):
        return
    model = sketch_model(source, settings.model)
    workload = with_stored_dtypes(describe_workload(model.spec, settings, data(model.spec)), model)
    expected = forecast(workload, settings)
    if expected.has_card and (problem := expected.problem):
        raise DoesNotFit(f"{problem.cause} Nothing was downloaded.", problem.advice)


def forecast(
    workload: Workload,
    settings: RecipeSettings,
    vram_gib: float | None = None,
    ram_gib: float | None = None,
    machine: Machine | None = None,
) -> Forecast:
    """Plan for this machine, or for a recent card of `vram_gib`. The engine plans again."""
    machine, gpu = machine or Machine.detect(), settings.device.first_gpu
    # With `vram_gib` given, the chosen GPU need not be in this machine.
    is_elsewhere = vram_gib and gpu not in range(len(machine.gpus))
    choice = machine.choices(settings.device.backend, None if is_elsewhere else gpu)[0]
    backend = "cuda" if vram_gib and not choice.card else choice.backend
    policy = get_backend(backend).policy(machine.host, choice.card)
    ram_gib = ram_gib or free_ram_gib()
    # A given `vram_gib` is dedicated VRAM, so this machine's own GPU is ignored.
    hardware = Hardware(machine.host, None if vram_gib else choice.card)
    total = vram_gib or hardware.total_vram_gib() or ram_gib - footprint.ENGINE_RAM_GIB
    usable = usable_gib(settings, total, total - MARGIN_GIB)
    budget = hardware.budget(policy, settings, usable, ram_gib)
    device = None if vram_gib else hardware.name
    if device and (speeds := read_record(device).speeds):
        budget = replace(budget, speeds=speeds)
    noted = Noted()
    try:
        plan, problem = choose_plan(workload, settings, budget, noted), None
    except DoesNotFit as error:
        plan, problem = leanest_plan(workload, settings, budget), error
    has_card, on_device = policy.device != "cpu", footprint.vram_gib(workload, plan)
    return Forecast(
        plan=plan,
        vram_gib=on_device if has_card else 0,
        ram_gib=budget.ram_needed_gib(workload, plan) + (0 if has_card else on_device),
        has_card=has_card,
        device=device,
        problem=problem,
        notices=tuple(noted.notices),
    )
