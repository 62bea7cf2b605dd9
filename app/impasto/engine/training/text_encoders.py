"""Training that reaches into CLIP: adapters on its layers, or new words in its vocabulary.

The encoders then run inside the step, and the cache holds tokens.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from impasto.dataset.captions.text import whole_word
from impasto.engine.adapters.adapter import Part
from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.encoding.encoders import Encoders
from impasto.engine.encoding.route import Route
from impasto.engine.encoding.stages import Prompt, Texts, tokenizer_names
from impasto.engine.families import clip
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import load
from impasto.engine.tensors import Tensors
from impasto.planning.plan import Plan

_CPU = torch.device("cpu")
# As ComfyUI and diffusers name an embedding's vectors for each encoder.
_EMBEDDING_NAMES = ("embedding.clip_l", "embedding.clip_g")


class Tokens(Texts):
    """With `train.method = "embedding"`, the trigger becomes words past the vocabulary's end."""

    def __init__(self, family: Family, plan: Plan, triggers: Sequence[str]) -> None:
        super().__init__(family, _CPU, plan)
        is_embedding = family.settings.train.method == "embedding"
        count = family.settings.embedding.tokens if is_embedding else 0
        self._trigger = triggers[0] if is_embedding else None
        self._words = [f"<|learned-{number}|>" for number in range(count)]
        self._encoders = Encoders(family, tokenizer_names(family), Route(_CPU, torch.float32))
        self._cache = self._encoders.cache("tokens", self._trigger, count)

    def _encode(self, prompt: Prompt, parts: dict[str, Any]) -> Tensors:
        caption = prompt.caption or ""
        if self._trigger:
            caption = whole_word(self._trigger).sub(" ".join(self._words), caption)
            for tokenizer in parts.values():
                tokenizer.add_tokens(self._words)
        return {"text": self._family.tokenise(parts, caption)}


def adapted_parts(family: Family, encoders: Mapping[str, nn.Module]) -> dict[str, Part]:
    train, parts = family.settings.train, {}
    for key, name in family.components.trainable_text.items():
        tower = clip.tower(encoders[name])
        layers = [path for path, layer in tower.named_modules() if isinstance(layer, nn.Linear)]
        parts[key] = Part(tower, layers, train.text_learning_rate / train.learning_rate)
    return parts


def add_embedding(family: Family, encoders: Mapping[str, nn.Module], trigger: str) -> FlatWeights:
    settings, start = family.settings.embedding, {}
    layers = dict(zip(_EMBEDDING_NAMES, encoders.values(), strict=False))
    layers = {name: clip.tower(encoder).embeddings for name, encoder in layers.items()}
    for (name, layer), component in zip(layers.items(), tokenizer_names(family), strict=True):
        tokenizer = load(family.model, component, _CPU, torch.float32)
        ids = tokenizer(settings.start.strip() or trigger, add_special_tokens=False).input_ids
        table: Any = layer.get_submodule("token_embedding").weight
        start[name] = table[list(itertools.islice(itertools.cycle(ids), settings.tokens))]
    weights = FlatWeights(start, table.device, table.dtype)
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
