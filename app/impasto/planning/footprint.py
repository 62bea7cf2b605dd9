"""Estimates a plan's VRAM, RAM and time from a family's spec alone."""

from dataclasses import dataclass
from typing import NamedTuple

from impasto.models.specs import FamilySpec
from impasto.planning.plan import BYTES_PER_WEIGHT, Mode, Plan, checkpointed_share

_GIB_PER_MILLION = 1e6 / 2**30
_MEGAPIXEL = 1024**2
# An fp32 weight and its gradient, a 16-bit working copy, and two copies of that one's gradient.
_BYTES_PER_ADAPTER_WEIGHT = 14
# Updating one tensor of a block takes several copies of it in fp32.
_UPDATE_BYTES_PER_BLOCK_WEIGHT = 2.5
# The share of the offloaded block inputs that is back in VRAM during the backward pass.
_INPUTS_IN_USE = 0.05
# In the model's dtype: two gathered blocks, a buffer, and a gradient that is reduced in fp32.
_COPIES_OF_A_SHARDED_BLOCK = 7
_TEXT_ACTIVATIONS_GIB = 0.25
# Further layers need gradients of more tensors. Counted on tiny models, and not measured on a GPU.
_KEPT_WITH_EXTRA_LAYERS = 1.15
# In megabytes: the largest layer of a text encoder in 16 bits, and its decoder's work space.
_UNPACKED_TEXT_LAYER = 300
# Work space of the matrix and convolution libraries, and what the allocator cannot use.
_OVERHEAD_GIB = 0.35
# Python, torch, the driver's libraries, and a checkpoint on its way to the disk.
ENGINE_RAM_GIB = 4.5
_CHUNK_GIB = 0.45
_TILE_MEGAPIXELS = 0.25
# These are fitted to profiles of an H100. A model's matmuls reach this share of the measured speed.
_SUSTAINED = 0.9
_GAIN_OF_PRODUCTS = 1.7
# How many times the activations' size is read or written, outside the large matmuls and attention.
_PASSES_COMPILED, _PASSES_EAGER = 6, 10
_DEQUANTIZING_BYTES_COMPILED, _DEQUANTIZING_BYTES_EAGER = 3, 8
# A quantized file's decoders are not compiled. This is counted from their passes, not measured.
_UNPACKING_BYTES = 12
_FORWARD_OF_ATTENTION = 0.24
# Less than half, since a rerun skips the block's last matmul.
_RERUN_OF_LAYERS = 0.36
# Python takes this many times as long as a graph to start a kernel.
_EAGER_LAUNCHES = 10


class Packed(NamedTuple):
    """The weights of quantized files that stay as they are stored."""

    # Their share of the weights in the denoiser's blocks, and the bytes that each takes.
    share: float = 0
    itemsize: float = 0
    # Those of the text encoders, in millions, and their size.
    text_weights: float = 0
    text_megabytes: float = 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    """All that a plan's cost depends on, besides the plan."""

    spec: FamilySpec
    # The area of the largest picture.
    pixels: int
    batch_size: int
    rank: int
    # Batches still to run.
    batches: int
    # Latent frames of the longest clip. An edit's source image counts as one more.
    frames: int = 1
    is_full: bool = False
    trains_text: bool = False
    # The adapter's size, as a multiple of a LoRA's of that rank.
    adapter_size: float = 1
    # The weights of convolutions that have a rank of their own, in millions.
    convolution_weights: float = 0
    has_extra_layers: bool = False
    # The weights of the LoRAs that are applied but not trained, in millions.
    frozen_weights: float = 0
    # Bytes per trained weight: optimizer state and accumulated gradients, then temporary space.
    state_bytes: float = 8
    scratch_bytes: float = 0
    # The GPUs that share a full model's weights, and those that share each example's tokens.
    shards: int = 1
    split: int = 1
    # The GPUs, or groups of them, that each take their own rows.
    replicas: int = 1
    # The name of the quantization that the denoiser's file has, beyond plain fp8.
    quantization: str | None = None
    packed: Packed = Packed()  # noqa: RUF009
    # The shares of the denoiser's other weights that are stored in fp8 and in 16 bits.
    fp8_share: float = 0
    half_share: float = 0
    # What earlier steps quantized.
    weights_so_far: Mode | None = None

    @property
    def adapter_weights(self) -> float:
        """The adapter's weights, in millions."""
        usual = self.spec.footprint.adapter_weights_per_rank * self.rank
        return usual * self.adapter_size + self.convolution_weights

    @property
    def megapixels(self) -> float:
        """The size of one example, as the denoiser sees it."""
        return self.frames * self.pixels / _MEGAPIXEL

    @property
    def pictures(self) -> float:
        """The batch's size, counted in 1024 x 1024 images."""
        text = self.spec.footprint.text_share
        return self.batch_size * (text + (1 - text) * self.megapixels / self.split)


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """A GPU's speeds: a mid-range desktop card's, unless they were measured."""

    # Of a large matmul, and of attention's two passes in the kernel that the run uses.
    tflops: float = 50
    attention_tflops: float = 35
    # Reads plus writes within VRAM.
    vram_gib_per_second: float = 350
    # Copy speed from RAM to VRAM.
    gib_per_second: float = 12


def vram_gib(workload: Workload, plan: Plan) -> float:
    """Return the peak VRAM of the largest stage, since the stages use the GPU in turn."""
    vae = 0 if plan.vae == "cpu" else autoencoder_gib(workload, plan)
    return max(training_gib(workload, plan), text_gib(workload, plan), vae)


def training_gib(workload: Workload, plan: Plan) -> float:
    size, itemsize = workload.spec.footprint, _itemsize(plan)
    in_vram = (1 - plan.stream) * size.block_weights
    in_vram += 2 * size.largest_block if plan.stream else 0
    weights = in_vram * _with_packed(_block_itemsize(plan), workload, plan)
    weights += size.other_weights * itemsize
    # The layer that is in use is unpacked. None is more than half of its block.
    weights += size.largest_block / 2 * itemsize if _packed_share(workload, plan) else 0
    if workload.shards > 1:
        # A shard of the weights and gradients, plus full copies of both for layers outside blocks.
        in_use = _COPIES_OF_A_SHARDED_BLOCK * size.largest_block + 2 * size.other_weights
        weights = 2 * weights / workload.shards + in_use * itemsize
    weights += _training_megabytes(workload, plan) + workload.frozen_weights * itemsize
    kept = (size.compiled_gib if plan.compile else size.kept_gib) - size.recomputed_gib
    kept *= _KEPT_WITH_EXTRA_LAYERS if workload.has_extra_layers else 1
    kept *= 1 - checkpointed_share(plan.recompute, plan.stream)
    activations = (size.recomputed_gib + kept) * workload.pictures * itemsize / 2
    activations -= (1 - _INPUTS_IN_USE) * _offloaded_gib(workload, plan)
    if plan.keep_attention:
        activations += _in_checkpointed_blocks(
            size.attention_gib or size.inputs_gib, workload, plan
        )
    activations += _TEXT_ACTIVATIONS_GIB * workload.batch_size if workload.trains_text else 0
    activations += _CHUNK_GIB if plan.attention == "math" else 0
    scratch = workload.adapter_weights * workload.scratch_bytes * _GIB_PER_MILLION
    return weights * _GIB_PER_MILLION + max(activations, scratch) + _OVERHEAD_GIB


def text_gib(workload: Workload, plan: Plan) -> float:
    size, packed, itemsize = workload.spec.footprint, workload.packed, _itemsize(plan)
    megabytes = size.text_weights * itemsize
    if plan.stream_text:
        megabytes *= size.text_resident
    elif packed.text_weights:
        megabytes += packed.text_megabytes - packed.text_weights * itemsize + _UNPACKED_TEXT_LAYER
    return megabytes * _GIB_PER_MILLION + _OVERHEAD_GIB


def autoencoder_gib(workload: Workload, plan: Plan) -> float:
    if not workload.spec.components.autoencoder:
        return 0
    megapixels = workload.pixels / _MEGAPIXEL
    megapixels = min(megapixels, _TILE_MEGAPIXELS) if plan.tile_autoencoder else megapixels
    itemsize = _itemsize(plan) if plan.vae == "usual" else 4
    return workload.spec.footprint.autoencoder_gib * megapixels * itemsize / 2 + _OVERHEAD_GIB


def ram_gib(workload: Workload, plan: Plan) -> float:
    vae = autoencoder_gib(workload, plan) if plan.vae == "cpu" else 0
    return ENGINE_RAM_GIB + held_in_ram_gib(workload, plan) + vae


def held_in_ram_gib(workload: Workload, plan: Plan) -> float:
    """Return the RAM for block swap and offloading. With `overlap`, all of it is pinned."""
    return _swapped_gib(workload, plan) + _offloaded_gib(workload, plan)


def compile_seconds(workload: Workload, plan: Plan) -> float:
    return (workload.spec.footprint.compile_seconds or 0) if plan.compile else 0


def batch_seconds(workload: Workload, plan: Plan, speeds: Speeds) -> float:
    """Estimate a batch's forward and backward pass."""
    layers, attention = _layer_seconds(workload, plan, speeds), _attention_seconds(workload, speeds)
    forward = layers / 2 + _FORWARD_OF_ATTENTION * attention
    rerun = _RERUN_OF_LAYERS * layers
    rerun += 0 if plan.keep_attention else _FORWARD_OF_ATTENTION * attention
    backward = (
        layers + attention - forward + rerun * checkpointed_share(plan.recompute, plan.stream)
    )
    # A fine-tune computes the weights' gradients too, and sends its swapped blocks back.
    backward += layers / 2 if workload.is_full else 0
    copying = _swapped_gib(workload, plan) / speeds.gib_per_second
    total = sum(_with_copying(each, copying, plan) for each in (forward, backward))
    total += copying if workload.is_full else 0
    total += 2 * _offloaded_gib(workload, plan) / speeds.gib_per_second
    launching = _EAGER_LAUNCHES * workload.spec.footprint.overhead_ms / 1000
    return total if plan.graph else max(total, launching)


def prediction_seconds(workload: Workload, plan: Plan, speeds: Speeds) -> float:
    """Estimate a batch's forward pass alone, as in sampling and validation."""
    forward = _layer_seconds(workload, plan, speeds) / 2
    forward += _FORWARD_OF_ATTENTION * _attention_seconds(workload, speeds)
    return _with_copying(forward, _swapped_gib(workload, plan) / speeds.gib_per_second, plan)


def _layer_seconds(workload: Workload, plan: Plan, speeds: Speeds) -> float:
    """Estimate all but attention in both passes: arithmetic, then reading and writing VRAM."""
    size = workload.spec.footprint
    tflop = size.tflop * (1 - size.attention_share) * workload.pictures
    passes = _PASSES_COMPILED if plan.compile else _PASSES_EAGER
    moved_gib = passes * size.kept_gib * workload.pictures * _itemsize(plan) / 2
    if plan.products:
        in_eight_bits = 0.5 if plan.exact_backward else 1
        tflop *= 1 - in_eight_bits + in_eight_bits / _GAIN_OF_PRODUCTS
        # Activations are quantized, and the backward pass transposes or restores each weight.
        moved_gib += size.kept_gib * workload.pictures + 2 * size.block_weights * _GIB_PER_MILLION
    elif plan.weights != "full":
        each = _DEQUANTIZING_BYTES_COMPILED if plan.compile else _DEQUANTIZING_BYTES_EAGER
        moved_gib += 2 * each * size.block_weights * _GIB_PER_MILLION
    unpacked = _packed_share(workload, plan) * size.block_weights
    moved_gib += 2 * _UNPACKING_BYTES * unpacked * _GIB_PER_MILLION
    arithmetic = tflop / (_SUSTAINED * speeds.tflops)
    return arithmetic + moved_gib / speeds.vram_gib_per_second + size.overhead_ms / 1000


def _attention_seconds(workload: Workload, speeds: Speeds) -> float:
    size = workload.spec.footprint
    length = size.text_share + (1 - size.text_share) * workload.megapixels
    tflop = size.tflop * size.attention_share * workload.batch_size * length**2 / workload.split
    return tflop / speeds.attention_tflops


def _with_copying(computing: float, copying: float, plan: Plan) -> float:
    # Even overlapped copies cost a little, since blocks differ in size and VRAM is shared.
    return max(computing, copying) + 0.1 * copying if plan.overlap else computing + copying


def _training_megabytes(workload: Workload, plan: Plan) -> float:
    """Return the megabytes of trained weights, gradients and optimizer state."""
    size = workload.spec.footprint
    if workload.is_full:
        # A compiled block hands over all of its gradients at once.
        update = _UPDATE_BYTES_PER_BLOCK_WEIGHT + (_itemsize(plan) if plan.compile else 0)
        states = (size.block_weights + size.other_weights) * workload.state_bytes / workload.shards
        encoders = size.text_weights * (_itemsize(plan) + workload.state_bytes)
        return states + size.largest_block * update + (encoders if workload.trains_text else 0)
    encoders = size.text_weights * _itemsize(plan) if workload.trains_text else 0
    return workload.adapter_weights * (_BYTES_PER_ADAPTER_WEIGHT + workload.state_bytes) + encoders


def _offloaded_gib(workload: Workload, plan: Plan) -> float:
    if not plan.offload:
        return 0
    return _in_checkpointed_blocks(workload.spec.footprint.inputs_gib, workload, plan)


def _in_checkpointed_blocks(usual_gib: float, workload: Workload, plan: Plan) -> float:
    """Scale what all blocks hold for one picture in 16 bits to this batch and plan."""
    return (
        usual_gib
        * checkpointed_share(plan.recompute, plan.stream)
        * workload.pictures
        * _itemsize(plan)
        / 2
    )


def _swapped_gib(workload: Workload, plan: Plan) -> float:
    itemsize = _block_itemsize(plan)
    if plan.weights == "full" and not workload.is_full:
        # Swapped weights wait in RAM in their file's dtype.
        fp8, half = workload.fp8_share, workload.half_share
        itemsize = fp8 * (1 + itemsize / 64) + half * 2 + (1 - fp8 - half) * itemsize
    itemsize = _with_packed(itemsize, workload, plan)
    return plan.stream * workload.spec.footprint.block_weights * itemsize * _GIB_PER_MILLION


def _packed_share(workload: Workload, plan: Plan) -> float:
    return workload.packed.share if plan.weights == "full" and not workload.is_full else 0


def _with_packed(itemsize: float, workload: Workload, plan: Plan) -> float:
    """Return the mean size of a block's weight, given that of one which is not packed."""
    return itemsize + _packed_share(workload, plan) * (workload.packed.itemsize - itemsize)


def _itemsize(plan: Plan) -> int:
    return 4 if plan.precision == "fp32" else 2


def _block_itemsize(plan: Plan) -> float:
    if plan.weights == "full":
        return _itemsize(plan)
    return BYTES_PER_WEIGHT[plan.weights] + (0 if plan.products else _itemsize(plan) / 64)
