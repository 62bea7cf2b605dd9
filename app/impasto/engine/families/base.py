"""All that the loop, the cache and the sampler need to know of a model family."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from impasto.dataset.examples.buckets import Framing
from impasto.engine.loading.loader import meta_model
from impasto.engine.loading.quantised import QuantisedLinear
from impasto.engine.tensors import Tensors
from impasto.engine.training.noise import Diffusion, Flow, NoiseProcess
from impasto.models.folder import ModelFolder
from impasto.settings.resolved import (
    ResolvedSettings,
)

# Tokenizers and text encoders, by their names in the model.
TextParts = Mapping[str, Any]
# Given the number of heads, then queries, keys and values, each `B, tokens, width`.
Attend = Callable[..., torch.Tensor]


class TokenSplit(Protocol):
    """Several GPUs that share each sample's tokens, which are the tensors' second dimension."""

    def own_tokens(self, whole: torch.Tensor) -> torch.Tensor: ...

    def all_tokens(self, part: torch.Tensor) -> torch.Tensor: ...

    def attend(self, attend: Attend, heads: int, *inputs: torch.Tensor) -> torch.Tensor:
        """Self-attention over all the tokens, for this rank's."""


def tokens_beyond(limit: int, tokenizer: Any, text: str) -> int:
    return max(0, len(tokenizer(text, verbose=False).input_ids) - limit)


class Family(ABC):
    """Pixels (-1 to 1) and latents are `B, C, T, H, W`. The defaults suit an `AutoencoderKL`."""

    # Raise it when encoding changes, so that cached entries are made again.
    encoding_version: ClassVar[int] = 1
    # Class names of the repeated blocks: the units that are recomputed.
    block_classes: ClassVar[tuple[str, ...]]
    # Matches the whole name of each linear or convolution layer that gets an adapter.
    adapted_layers: ClassVar[str]
    # The blocks' arguments that have a dimension of picture tokens, and which one that is.
    token_dimensions: ClassVar[Mapping[str, int]] = {"hidden_states": 1}
    # The blocks' arguments that come out of the block before.
    carried: ClassVar[tuple[str, ...]] = ()
    # Latent pixels along one side of a token.
    patch: ClassVar[int] = 1
    # The model takes the guidance scale as an input, in place of a second, empty prompt.
    has_distilled_guidance = False

    def __init__(self, model: ModelFolder, settings: ResolvedSettings) -> None:
        self.model = model
        self.settings = settings
        self.components = model.spec.components

    # Layout

    @cached_property
    def denoiser_outline(self) -> nn.Module:
        """Every expert has the same one."""
        return meta_model(self.model, self.components.denoiser)

    def blocks(self, denoiser: nn.Module) -> list[nn.Module]:
        """In the order in which they run, as nearly as matters for fetching them ahead."""
        named = sorted(denoiser.named_modules(), key=lambda item: item[0].startswith("up_blocks"))
        # Sharding gives a block a class of its own.
        classes = {prefix + name for name in self.block_classes for prefix in ("", "FSDP")}
        return [block for _, block in named if type(block).__name__ in classes]

    def split_tokens(self, denoiser: Any, split: TokenSplit) -> None:
        """Where the spec has `split_heads`: make the denoiser work on this rank's tokens alone."""
        raise NotImplementedError

    def is_worth_compiling(self, block: nn.Module) -> bool:
        return True

    def adapter_targets(self, denoiser: nn.Module) -> list[str]:
        return sorted(
            name
            for name, layer in denoiser.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d | QuantisedLinear)
            and re.fullmatch(self.adapted_layers, name)
        )

    def export_name(self, layer: str) -> str:
        return f"{self.components.denoiser}.{layer}"

    # Text

    def encode_text(self, parts: TextParts, caption: str) -> Tensors:
        """`text` is `tokens, width`; the rest is the family's own. No batch dimension."""
        return {}

    def encode_instruction(self, parts: TextParts, caption: str, source: torch.Tensor) -> Tensors:
        """In place of `encode_text`, where the text encoder sees the source: pixels in fp32."""
        raise NotImplementedError

    def tokenise(self, tokenizers: TextParts, caption: str) -> torch.Tensor:
        """Where text is trained: `tokens, encoders`. Each token's id plus one; zero is none."""
        raise NotImplementedError

    def read_tokens(self, encoders: TextParts, tokens: torch.Tensor) -> Tensors:
        """What `encode_text` gives, for a batch. It may not wait for the device."""
        raise NotImplementedError

    def text_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of an encoded short caption, for trials that run before any is encoded."""
        return {}

    def tokens_cut(self, tokenizers: TextParts, caption: str) -> int:
        """How many of the caption's last tokens the model never sees."""
        return 0

    def unconditional(self, empty_caption: Tensors) -> Tensors:
        """What stands for no caption, in dropout and in guidance."""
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
        """What `predict` needs of the picture that a clip of `frames`, or an edit, starts from.

        `parts` holds the autoencoder and the vision components. No batch dimension. An entry
        `known` is the latent's first frames as they are given: no loss is taken on those.
        """
        raise NotImplementedError

    def source_shapes(self, width: int, height: int, frames: int) -> dict[str, tuple[int, ...]]:
        """Of an encoded source, for trials of a model that cannot do without one."""
        return {}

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
        if self.model.spec.objective == "flow":
            return Flow(config, settings.noise, self.patch)
        in_pixels, revision = not self.components.autoencoder, settings.train.revision
        return Diffusion(config, settings.model, settings.noise, in_pixels, revision)

    def expert_for(self, timestep: float) -> int:
        """Its place in `components.experts`, which lists them from the most noise to the least."""
        return 0

    def expert_noise(self, expert: int) -> tuple[NoiseProcess, float, float]:
        """Return the noise that an expert trains on, its lowest timestep, and its upper limit."""
        raise NotImplementedError

    def guide(self, prompted: torch.Tensor, plain: torch.Tensor, scale: float) -> torch.Tensor:
        """Classifier-free guidance, on predictions with no batch dimension."""
        return torch.lerp(plain, prompted, scale)

    @abstractmethod
    def predict(self, denoiser: Any, inputs: Tensors) -> torch.Tensor:
        """The model's guess at the noise process's target. It may not wait for the device.

        `inputs` holds `noisy` in the model's type, `timestep`, the encoded text and source, and
        the picture's conditioning; `text_mask` if texts were padded with zeros to one length;
        `guidance` in distilled sampling.
        """
