"""A memory plan: how a run uses its GPU. It is data, and changes no setting of the training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from impasto_backends.policy import AttentionKernel, Dtype

WeightType = Literal["full", "int8", "fp8", "int6", "nf4"]
# Each is safer and slower than the one before. "plain" is fp32 without cuDNN, MIOpen or fusing.
VaeRoute = Literal["usual", "fp32", "plain", "cpu"]
BYTES_PER_WEIGHT = {"int8": 1, "fp8": 1, "int6": 0.75, "nf4": 0.5}


def checkpointed_share(recompute: float, stream: float) -> float:
    """Return the share of blocks with gradient checkpointing, which a swapped block always has."""
    return 1 - (1 - recompute) * (1 - stream)


class Mode(NamedTuple):
    """The fields of a `Plan` that say what it quantizes."""

    weights: WeightType
    products: bool = False
    exact_backward: bool = False

    @classmethod
    def of(cls, plan: Mapping[str, Any]) -> "Mode":
        """Read a stored plan, which may be from an earlier release."""
        return cls(plan["weights"], plan["products"], plan.get("exact_backward", False))


@dataclass(frozen=True, kw_only=True)
class Plan:
    precision: Dtype
    attention: AttentionKernel
    # The share of blocks with gradient checkpointing.
    recompute: float
    graph: bool
    # Checkpointed blocks keep attention's output, and recompute only the rest.
    keep_attention: bool = False
    # Pad captions to one length, which graphs need, but whose mask rules out the flash kernel.
    pad_text: bool = True
    # How the frozen linear layers in the blocks are stored.
    weights: WeightType = "full"
    # Quantize the activations too, and use 8-bit matmuls.
    products: bool = False
    # With those, keep the backward pass's matmuls in the model's precision.
    exact_backward: bool = False
    # Rotate the operands of int8 matmuls, which runs from before revision 3 do not.
    rotate: bool = True
    # The cosine of the adapter's gradient to the exact model's, once a trial has measured it.
    cosine: float | None = None
    # Block swap: the share of those weights that is kept in RAM.
    stream: float = 0
    # Overlap the copies between RAM and VRAM with computation.
    overlap: bool = True
    compile: bool = False
    # Offload the inputs of gradient-checkpointed blocks to RAM.
    offload: bool = False
    # The text encoders go from disk to the GPU, a block at a time.
    stream_text: bool = False
    vae: VaeRoute = "usual"
    tile_autoencoder: bool = False

    @property
    def mode(self) -> Mode:
        return Mode(self.weights, self.products, self.exact_backward)
