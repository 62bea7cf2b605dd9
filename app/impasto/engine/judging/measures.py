"""Measures likeness, prompt following, copying and leak, from colour and DINOv2 patches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import layer_norm, normalize, unfold
from transformers import AutoModel

from impasto.planning.judge_prompts import PromptKind
from impasto.runs.events import Judgement

# A `patches, width` tensor of unit vectors for each level. The first level is colour.
Features = list[torch.Tensor]
Drawn = Mapping[PromptKind, Sequence[Features]]
SIDE = 224
_COLOUR_SIDE = 32
# Radians for half of the range of a channel. Colours a third of the range apart do not match.
_COLOUR_PITCH = 3
# The part of two pooled vectors' cosine that is due to colour.
_COLOUR_SHARE = 0.2
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_NEAREST_PHOTOS = 3
# Few or varied photos resemble each other hardly more than the base model's images do. The likeness
# scale then spans this share of the way to a perfect match.
_LEAST_SPAN = 0.25
# A copy is this share of the way from a photo's nearest neighbour to the photo itself.
_COPY = 0.5
_LEAST_LIKENESS_FOR_LEAK = 0.15


class Describer:
    """Extracts features on the CPU, to spare VRAM. With no model `folder`, it uses only colour."""

    def __init__(self, folder: Path | None) -> None:
        self._model: Any = folder and AutoModel.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            disable_mmap=True,
            # It runs beside training, which sets the attention kernel for the whole process.
            attn_implementation="eager",
        )

    @torch.no_grad()
    def __call__(self, picture: Image.Image) -> Features:
        colours = _pixels(picture, _COLOUR_SIDE, Image.Resampling.BOX) * 2 - 1
        angles = _COLOUR_PITCH * unfold(colours, 3, stride=2).T
        levels = [torch.cat([angles.cos(), angles.sin()], dim=1)]
        if self._model:
            pixels = (_pixels(picture, SIDE, Image.Resampling.BICUBIC) - _MEAN) / _STD
            output = self._model(pixels[None], output_hidden_states=True)
            # The last layer encodes what a thing is, and the early ones what sets this one apart.
            depth = len(output.hidden_states) - 1
            early = (output.hidden_states[depth // share] for share in (4, 2))
            layers = [*(layer_norm(x, x.shape[-1:]) for x in early), output.last_hidden_state]
            patches = (SIDE // self._model.config.patch_size) ** 2
            levels += [layer[0, -patches:] for layer in layers]
        return [normalize(level, dim=1) for level in levels]


class Photos:
    """The pictures that a run learns from, which samples are compared with."""

    def __init__(self, photos: Sequence[Features], is_style: bool = False) -> None:
        # By level: `photos, patches, width`.
        self._levels = [torch.stack(level) for level in zip(*photos, strict=True)]
        self._weights = [_patch_weights(level, is_style) for level in self._levels]
        among = torch.stack([self.matches(photo) for photo in photos])
        # A lone photo matches no other.
        among.diagonal(dim1=0, dim2=2).fill_(-1)
        self.own_likeness = _nearest(among, max(1, len(photos) - 1)).mean(0)
        self.nearest_other = among.mean(1).amax(1).median()

    def matches(self, picture: Features) -> torch.Tensor:
        """Return `levels, photos`: how well a photo's patches are found anywhere in the picture."""
        return torch.stack(
            [
                ((level @ own.T).amax(2) * weights).sum(1)
                for level, weights, own in zip(self._levels, self._weights, picture, strict=True)
            ]
        )

    def likeness(self, picture: Features) -> torch.Tensor:
        """Return, for each level, the mean match with the nearest few photos."""
        return _nearest(self.matches(picture), len(self._levels[0]))

    def hold(self, scene: Features) -> torch.Tensor:
        """Return how well the photos match a scene's colours: the 75th percentile over photos."""
        return _presence(scene[0], self._levels[0]).quantile(0.75)


class Measurer:
    """Measures a checkpoint's images against the photos, and the base model's (`before`)."""

    def __init__(self, photos: Sequence[Features], before: Drawn, is_style: bool) -> None:
        self._photos = Photos(photos, is_style)
        # A style may change any scene's colours, and prompt following is measured by colour alone.
        self._scenes = [] if is_style else before["scene"]
        self._start = {kind: self._likeness(pictures) for kind, pictures in before.items()}
        start = torch.cat([self._start["subject"], self._start["scene"]]).mean(0)
        self._span = torch.maximum(self._photos.own_likeness - start, _LEAST_SPAN * (1 - start))
        usual = self._photos.nearest_other.maximum(self._closest(before["subject"]).median())
        self._copy_from = usual + _COPY * (1 - usual)

    def __call__(self, step: int, drawn: Drawn) -> Judgement:
        gains = {
            kind: ((self._likeness(pictures) - self._start[kind]) / self._span).mean(1)
            for kind, pictures in drawn.items()
        }
        kept = [
            bool(_presence(asked[0], picture[0]) > self._photos.hold(asked))
            for asked, picture in zip(self._scenes, drawn["scene"], strict=False)
        ]
        own, leak = gains["subject"].mean(), None
        if len(gains["stranger"]) and own > _LEAST_LIKENESS_FOR_LEAK:
            leak = (gains["stranger"].mean() / own).clamp(0, 1).item()
        return Judgement(
            step=step,
            gains=tuple(
                round(x, 4) for x in [*gains["subject"].tolist(), *gains["scene"].tolist()]
            ),
            following=sum(kept) / len(kept) if kept else None,
            scenes=len(kept),
            copying=(self._closest(drawn["subject"]) > self._copy_from).double().mean().item(),
            leak=leak,
        )

    def _likeness(self, pictures: Sequence[Features]) -> torch.Tensor:
        rows = [self._photos.likeness(picture) for picture in pictures]
        return torch.stack(rows) if rows else torch.empty(0, len(self._photos.own_likeness))

    def _closest(self, pictures: Sequence[Features]) -> torch.Tensor:
        return torch.stack([self._photos.matches(each).mean(0).amax() for each in pictures])


def pooled(features: Features) -> torch.Tensor:
    """Return one unit vector for what stands out in a picture: what it is, and its colours."""
    colours, last = (
        normalize(_patch_weights(level[None], is_style=False)[0] @ level, dim=0)
        for level in (features[0], features[-1])
    )
    return torch.cat([colours * _COLOUR_SHARE**0.5, last * (1 - _COLOUR_SHARE) ** 0.5])


def _pixels(picture: Image.Image, side: int, method: Image.Resampling) -> torch.Tensor:
    """Squeeze the picture to a square, since a crop could cut the subject off."""
    square = np.array(picture.convert("RGB").resize((side, side), method))
    return torch.from_numpy(square).permute(2, 0, 1) / 255


def _patch_weights(level: torch.Tensor, is_style: bool) -> torch.Tensor:
    """Weigh patches by how they stand out from their photo, or equally for a style."""
    distances = (level - level.median(1, keepdim=True).values).square().sum(2)
    weights = torch.ones_like(distances) if is_style else distances.square() + 1e-12
    return weights / weights.sum(1, keepdim=True)


def _nearest(matches: torch.Tensor, at_most: int) -> torch.Tensor:
    return matches.topk(min(_NEAREST_PHOTOS, at_most)).values.mean(-1)


def _presence(patches: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """Return how well `patches` are found in each picture of `among`."""
    return (among @ patches.T).amax(-2).mean(-1)
