"""What a plan will cost in memory and time, reckoned from a family's spec alone."""

from dataclasses import dataclass

from impasto.catalog.families import FamilySpec
from impasto.catalog.plan import BYTES_PER_WEIGHT, Plan

_GIB_PER_MILLION = 1e6 / 2**30
_MEGAPIXEL = 1024**2
# An fp32 weight, its gradient and two moments; a 16-bit copy, and its gradient twice over.
_BYTES_PER_ADAPTER_WEIGHT = 22
# Work space of the matrix and convolution libraries, and what the allocator cannot use.
_OVERHEAD_GIB = 0.35
# Python, torch, the driver's libraries, and a checkpoint on its way to the disk.
ENGINE_RAM_GIB = 4.5
_AUTOENCODER_GIB_PER_MEGAPIXEL = 1.5
_CHUNK_GIB = 0.45
_TILE_MEGAPIXELS = 0.25


@dataclass(frozen=True, kw_only=True)
class Work:
    spec: FamilySpec
    # Of the largest picture.
    pixels: int
    batch_size: int
    rank: int
    # Batches still to run.
    batches: int

    @property
    def pictures(self) -> float:
        """The batch, in pictures of 1024 x 1024."""
        text = self.spec.footprint.text_share
        return self.batch_size * (text + (1 - text) * self.pixels / _MEGAPIXEL)


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """A mid-range desktop card's, unless they were measured."""

    tflops: float = 50
    # From RAM to the card.
    gib_per_second: float = 12


def vram_gib(work: Work, plan: Plan) -> float:
    """The stages have the card in turn, so the largest decides."""
    return max(training_gib(work, plan), text_gib(work, plan), autoencoder_gib(work, plan))


def training_gib(work: Work, plan: Plan) -> float:
    size, width = work.spec.footprint, _width(plan)
    on_card = (1 - plan.stream) * size.block_weights
    on_card += 2 * size.largest_block if plan.stream else 0
    weights = on_card * _block_width(plan) + size.other_weights * width
    weights += size.adapter_weights_per_rank * work.rank * _BYTES_PER_ADAPTER_WEIGHT
    # A streamed block is always recomputed.
    kept = (size.compiled_gib if plan.compile else size.kept_gib) - size.recomputed_gib
    kept *= (1 - plan.recompute) * (1 - plan.stream)
    activations = (size.recomputed_gib + kept) * work.pictures * width / 2
    activations += _CHUNK_GIB if plan.attention == "math" else 0
    return weights * _GIB_PER_MILLION + activations + _OVERHEAD_GIB


def text_gib(work: Work, plan: Plan) -> float:
    weights = work.spec.footprint.text_weights * _width(plan) * _GIB_PER_MILLION
    return weights * (0.12 if plan.stream_text else 1) + _OVERHEAD_GIB


def autoencoder_gib(work: Work, plan: Plan) -> float:
    if not work.spec.components.autoencoder:
        return 0
    megapixels = work.pixels / _MEGAPIXEL
    megapixels = min(megapixels, _TILE_MEGAPIXELS) if plan.tile_autoencoder else megapixels
    return _AUTOENCODER_GIB_PER_MEGAPIXEL * megapixels * _width(plan) / 2 + _OVERHEAD_GIB


def ram_gib(work: Work, plan: Plan) -> float:
    text = work.spec.footprint.text_weights * _width(plan) * _GIB_PER_MILLION
    return ENGINE_RAM_GIB + max(_streamed_gib(work, plan), text if plan.stream_text else 0)


def seconds(work: Work, plan: Plan, speeds: Speeds) -> float:
    """Of the whole run. Only good enough to rank plans: the factors are an H100's."""
    forward = work.spec.footprint.tflop * work.pictures / speeds.tflops
    forward *= 0.8 if plan.compile else 1.15
    if plan.products:
        forward *= 0.8 if plan.compile else 1.6
    elif plan.weights != "full":
        forward *= 1.2 if plan.weights == "nf4" else 1.1
    backward = forward * (2.2 - (1 - plan.recompute) * (1 - plan.stream))
    copying = _streamed_gib(work, plan) / speeds.gib_per_second
    if plan.overlap:
        batch = max(forward, copying) + max(backward, copying) + 0.1 * copying
    else:
        batch = forward + backward + 2 * copying
    return batch * work.batches + plan.compile * (work.spec.footprint.compile_seconds or 0)


def _streamed_gib(work: Work, plan: Plan) -> float:
    return plan.stream * work.spec.footprint.block_weights * _block_width(plan) * _GIB_PER_MILLION


def _width(plan: Plan) -> int:
    return 4 if plan.precision == "fp32" else 2


def _block_width(plan: Plan) -> float:
    if plan.weights == "full":
        return _width(plan)
    return BYTES_PER_WEIGHT[plan.weights] + (0 if plan.products else _width(plan) / 64)
