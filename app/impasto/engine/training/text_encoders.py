"""Trains CLIP: its own weights, adapters on its layers, or new tokens (textual inversion).

The encoders then run inside the step, and the cache holds tokens.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from impasto.engine.adapters.adapter import Part
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.encoding.texts import tokenizer_names
from impasto.engine.families import clip
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import load
from impasto.engine.tensors import Tensors

_CPU = torch.device("cpu")
# As ComfyUI and diffusers name an embedding's vectors for each encoder.
_EMBEDDING_NAMES = ("embedding.clip_l", "embedding.clip_g")


def trained_encoders(family: Family) -> list[str]:
    """List the components that run inside the step."""
    return [*family.components.trainable_text.values()] if family.settings.train.trains_text else []


def adapted_parts(family: Family, encoders: Mapping[str, nn.Module]) -> dict[str, Part]:
    """Return the text encoders' layers that get an adapter."""
    train, parts = family.settings.train, {}
    for key, name in family.components.trainable_text.items():
        tower = clip.tower(encoders[name])
        layers = [path for path, layer in tower.named_modules() if isinstance(layer, nn.Linear)]
        parts[key] = Part(tower, layers, train.text_learning_rate / train.learning_rate)
    return parts


def encoder_weights(encoders: Mapping[str, nn.Module]) -> Tensors:
    """Return all the encoders' weights, by the names that a fine-tune's checkpoint has for them."""
    named: Tensors = {}
    for component, encoder in encoders.items():
        # transformers has this part of the path in some versions and classes only.
        prefix = "text_model." if clip.tower(encoder) is encoder else ""
        named |= {f"{component}/{prefix}{name}": w for name, w in encoder.named_parameters()}
    return named


def add_embedding(family: Family, encoders: Mapping[str, nn.Module], trigger: str) -> FlatWeights:
    """Extend the encoders' vocabularies, and return the new words' vectors."""
    settings, start = family.settings.embedding, {}
    layers = dict(zip(_EMBEDDING_NAMES, encoders.values(), strict=False))
    layers = {name: clip.tower(encoder).embeddings for name, encoder in layers.items()}
    for (name, layer), component in zip(layers.items(), tokenizer_names(family), strict=True):
        tokenizer = load(family.model, component, _CPU, torch.float32)
        ids = tokenizer(settings.start.strip() or trigger, add_special_tokens=False).input_ids
        table: Any = layer.get_submodule("token_embedding").weight
        start[name] = table[list(itertools.islice(itertools.cycle(ids), settings.tokens))]
    weights = FlatWeights(start, table.device, dict.fromkeys(start, table.dtype), {})
    for name, layer in layers.items():
        known = layer.get_submodule("token_embedding")
        layer.token_embedding = _WithNewWords(known, weights.parameters[name])
    return weights


class _WithNewWords(nn.Module):
    def __init__(self, known: Any, vectors: torch.Tensor) -> None:
        super().__init__()
        self.known, self.vectors = known, vectors

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        count = self.known.num_embeddings
        is_word = ids[..., None] == count + torch.arange(len(self.vectors), device=ids.device)
        learned = is_word.to(self.vectors.dtype) @ self.vectors
        return torch.where(ids[..., None] < count, self.known(ids.clamp(max=count - 1)), learned)
