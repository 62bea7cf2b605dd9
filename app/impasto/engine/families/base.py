"""All that the loop, the cache and the sampler need to know of a model family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.nn.functional import pad

from impasto.adapters.layer_names import LayerNames
from impasto.adapters.targets import extra_patterns
from impasto.dataset.examples.buckets import Framing
from impasto.engine.loading.loader import drop_idle_layers, meta_model
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Diffusion, Flow, NoiseProcess
from impasto.models.distilled import distilled_spec
from impasto.models.folder import ModelFolder
from impasto.settings.resolved import ResolvedSettings

# Tokenizers and text encoders, by their names in the model.
TextParts = Mapping[str, Any]
# Given the number of heads, then queries, keys and values, each `B, tokens, width`.
Attend = Callable[..., torch.Tensor]


class TokenSplit(Protocol):
    """Several GPUs that share each sample's tokens, which are the tensors' second dimension."""

    def own_tokens(self, whole: torch.Tensor) -> torch.Tensor: ...

    def all_tokens(self, part: torch.Tensor) -> torch.Tensor: ...

    def attend(self, attend: Attend, heads: int, *inputs: torch.Tensor) -> torch.Tensor:
        """Run self-attention over all the tokens, and return this rank's."""


def tokens_beyond(limit: int, tokenizer: Any, text: str) -> int:
    return max(0, len(tokenizer(text, verbose=False).input_ids) - limit)


def as_references(encoded: Sequence[Tensors]) -> Tensors:
    """Name an edit's further pictures, each from `encode_source`, as inputs of `predict`."""
    return {f"reference_{place}": each["before"] for place, each in enumerate(encoded)}


def pictures_in(inputs: Tensors) -> list[torch.Tensor]:
    """List the latents that the denoiser sees: the noisy one, then those that it is an edit of."""
    count = sum(name.startswith("reference_") for name in inputs)
    names = ("noisy", "before", *(f"reference_{place}" for place in range(count)))
    return [inputs[name].to(inputs["noisy"].dtype) for name in names if name in inputs]


class Family(ABC):
    """How one architecture encodes text and pictures, and how its denoiser is called.

    Pixels (-1 to 1) and latents are `B, C, T, H, W`. The defaults suit an `AutoencoderKL`.
    """

    # Increase this when encoding changes, to invalidate the cache.
    encoding_version: ClassVar[int] = 1
    # Class names of the repeated blocks: the units of gradient checkpointing and block swap.
    block_classes: ClassVar[tuple[str, ...]]
    # Latent pixels along one side of a token.
    patch: ClassVar[int] = 1
    # ComfyUI pads T5's tokens to this many, where diffusers pads to the spec's `caption_tokens`.
    least_tokens: ClassVar[int] = 0
    # The tokenizer whose tokens count against the spec's `caption_tokens`.
    caption_tokenizer: ClassVar[str] = "tokenizer"
    # A family overrides this to sample with another sigma schedule.
    flow_class: ClassVar[type[Flow]] = Flow

    def __init__(self, model: ModelFolder, settings: ResolvedSettings) -> None:
        self.model = model
        self.settings = settings
        self.components = model.spec.components
        self.caption_tokens = model.spec.caption_tokens

    # Layout

    @cached_property
    def denoiser_config(self) -> dict[str, Any]:
        return self.model.config(self.components.denoiser)

    @cached_property
    def meta_denoiser(self) -> nn.Module:
        """The denoiser as the run loads it, without weights. Every expert has the same one."""
        name = self.components.denoiser
        whole, is_full = meta_model(self.model, name), self.settings.train.method == "full"
        return whole if is_full else drop_idle_layers(whole, self.model, name)

    def blocks(self, denoiser: nn.Module) -> list[nn.Module]:
        """List the blocks in running order, closely enough for block swap's prefetching."""
        named = sorted(denoiser.named_modules(), key=lambda item: item[0].startswith("up_blocks"))
        # FSDP2 renames a block's class with the prefix FSDP.
        classes = {prefix + name for name in self.block_classes for prefix in ("", "FSDP")}
        return [block for _, block in named if type(block).__name__ in classes]

    def split_tokens(self, denoiser: Any, split: TokenSplit) -> None:
        """Make the denoiser work on this rank's tokens alone, if the spec has `split_heads`."""
        raise NotImplementedError

    @property
    def adapted_layers(self) -> str:
        """A pattern for the whole name of each linear or convolution layer that gets an adapter."""
        spec = self.model.spec
        return "|".join([*spec.adapted_layers, *extra_patterns(spec, self.settings.adapter)])

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        return sorted(
            name
            for name, layer in denoiser.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d | QuantizedLinear)
            and re.fullmatch(self.adapted_layers, name)
        )

    def export_name(self, layer: str) -> str:
        """Name a layer as an exported file does."""
        return self._names.in_export(layer)

    @cached_property
    def _names(self) -> LayerNames:
        return LayerNames(self.model.spec, self.denoiser_config)

    # Text

    @property
    def padded_tokens(self) -> int:
        """The length that `padded_ids` pads to. It is part of the text cache's key."""
        return self.least_tokens if self.settings.train.revision > 2 else self.caption_tokens

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """Encode one caption as `text`, shaped `tokens, width`, plus any extra entries."""
        return {}

    def encode_instruction(self, parts: TextParts, caption: str, *sources: torch.Tensor) -> Tensors:
        """Encode a caption with its source images in fp32, for a text encoder that sees them."""
        raise NotImplementedError

    def tokenise(self, tokenizers: TextParts, caption: str) -> torch.Tensor:
        """Tokenise for text encoder training: `tokens, encoders` of id + 1, with 0 for padding."""
        raise NotImplementedError

    def read_tokens(self, encoders: TextParts, tokens: torch.Tensor) -> Tensors:
        """Encode a batch from `tokenise` as `encode_text` would, without a GPU sync."""
        raise NotImplementedError

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return a short caption's encoded shapes, for trials that run before any is encoded."""
        return {}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        """Count the tokens that are truncated from a caption."""
        if not self.caption_tokens:
            return 0
        return tokens_beyond(self.caption_tokens, tokenizers[self.caption_tokenizer], caption)

    def caption_ids(self, tokenizer: Any, text: str, device: Any, **options: Any) -> torch.Tensor:
        """Tokenise as much of a caption as the model reads, as a batch of one."""
        tokens = tokenizer(text, max_length=self.caption_tokens, truncation=True, **options)
        return torch.tensor([tokens.input_ids], device=device)

    def padded_ids(self, tokenizer: Any, text: str, device: Any) -> torch.Tensor:
        tokens = self.caption_ids(tokenizer, text, device)
        missing = max(0, self.padded_tokens - tokens.shape[1])
        return pad(tokens, (0, missing), value=tokenizer.pad_token_id)

    def unconditional(self, empty_caption: Tensors) -> Tensors:
        """Return the unconditional embedding, for caption dropout and CFG."""
        return empty_caption

    def picture_conditioning(self, framing: Framing) -> Tensors:
        return {}

    # Media

    @cached_property
    def _autoencoder_config(self) -> dict[str, Any]:
        return self.model.config(self.components.autoencoder or "")

    def latent_shape(self, width: int, height: int, frames: int = 1) -> torch.Size:
        config = self._autoencoder_config
        scale = 2 ** (len(config["block_out_channels"]) - 1)
        return torch.Size((config["latent_channels"], 1, height // scale, width // scale))

    def encode_media(self, autoencoder: Any, pixels: torch.Tensor) -> torch.Tensor:
        config = autoencoder.config
        latents: torch.Tensor = autoencoder.encode(pixels[:, :, 0]).latent_dist.mode().float()
        return latents.sub(config.shift_factor or 0).mul(config.scaling_factor).unsqueeze(2)

    @property
    def continues_first_frames(self) -> bool:
        return self.model.spec.continues_first_frames(self.settings.model.image_to_video)

    def encode_source(self, parts: Mapping[str, Any], source: torch.Tensor, frames: int) -> Tensors:
        """Encode the conditioning image of an edit, or of a clip with `frames`, for `predict`.

        `parts` holds the VAE and the vision components. The result has no batch dimension. Its
        `known` entry, if any, holds the given first latent frames, which the loss leaves out.
        """
        return {"before": self.encode_media(parts["vae"], source)[0]}

    def source_shapes(self, width: int, height: int, frames: int) -> dict[str, tuple[int, ...]]:
        """Return an encoded source's shapes, for trials of a model that cannot do without one."""
        source = self.model.spec.source
        return (
            {"before": self.latent_shape(width, height)} if source and not source.optional else {}
        )

    def decode_media(self, autoencoder: Any, latents: torch.Tensor) -> torch.Tensor:
        config = autoencoder.config
        latents = latents[:, :, 0] / config.scaling_factor + (config.shift_factor or 0)
        pixels: torch.Tensor = autoencoder.decode(latents.to(autoencoder.dtype)).sample
        return pixels.float().unsqueeze(2)

    def use_small_tiles(self, autoencoder: Any) -> None:
        # The stock tiles are as large as the pictures that the model was made for.
        scale = autoencoder.tile_sample_min_size // autoencoder.tile_latent_min_size
        autoencoder.enable_tiling()
        autoencoder.tile_sample_min_size, autoencoder.tile_latent_min_size = 512, 512 // scale

    # Denoising

    @cached_property
    def process(self) -> NoiseProcess:
        config, settings = self.model.config("scheduler"), self.settings
        # A run that was begun with no training adapter keeps the noise that it began with.
        if settings.model.held_adapter and (
            distilled := distilled_spec(self.model, settings.model)
        ):
            config |= distilled.scheduler
        if self.model.spec.objective == "flow":
            return self.flow_class(config, settings.noise, self.patch)
        if settings.sample.speed_lora:
            # In a few steps, the usual spacing would start far below pure noise.
            config |= {"timestep_spacing": "trailing"}
        in_pixels, revision = not self.components.autoencoder, settings.train.revision
        return Diffusion(config, settings.model, settings.noise, in_pixels, revision)

    @cached_property
    def has_distilled_guidance(self) -> bool:
        """Whether the model takes the guidance scale as an input, in place of CFG."""
        return False

    def expert_for(self, timestep: float) -> int:
        """Return a timestep's index in `components.experts`, ordered from high to low noise."""
        return 0

    def expert_noise(self, expert: int) -> tuple[NoiseProcess, float, float]:
        """Return the noise that an expert trains on, its lowest timestep, and its upper limit."""
        raise NotImplementedError

    def guide(self, prompted: torch.Tensor, plain: torch.Tensor, scale: float) -> torch.Tensor:
        """Apply CFG to predictions with no batch dimension."""
        return torch.lerp(plain, prompted, scale)

    @abstractmethod
    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        """Predict the noise process's target, without a GPU sync.

        `inputs` holds `noisy` in the model's type, `timestep`, the encoded text and source, and
        the picture's conditioning; `text_mask` if texts were padded with zeros to one length;
        `guidance` in distilled sampling.
        """
