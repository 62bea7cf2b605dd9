"""CLIP reads 77 tokens at a time, so longer captions are encoded in chunks and joined."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from impasto.engine.families.tokens import attend
from impasto.models.specs import CLIP_CHUNK

# A chunk with its BOS and EOS tokens.
WINDOW = CLIP_CHUNK + 2
_END_MARK = 49407


class Reading(NamedTuple):
    """An encoder's states for each caption of a batch, with its chunks joined."""

    last_but_one: torch.Tensor
    last: torch.Tensor
    # The pooled output: the last state at the first chunk's EOS token.
    summary: torch.Tensor


def chunks(tokenizer: Any, caption: str, limit: int) -> torch.Tensor:
    """Tokenise up to `limit` tokens of a caption, as one padded row for each chunk."""
    tokens = _tokens(tokenizer, caption)[:limit]
    rows = []
    for start in range(0, max(1, len(tokens)), CLIP_CHUNK):
        chunk = tokens[start : start + CLIP_CHUNK]
        padding = [tokenizer.pad_token_id] * (CLIP_CHUNK - len(chunk))
        rows.append([tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding])
    return torch.tensor(rows)


def encode(parts: Mapping[str, Any], caption: str, limit: int, suffix: str = "") -> Any:
    """Run the encoder whose name has that suffix, such as `_2`. Each chunk has a row."""
    tokenizer, encoder = parts[f"tokenizer{suffix}"], parts[f"text_encoder{suffix}"]
    return encoder(chunks(tokenizer, caption, limit).to(encoder.device), output_hidden_states=True)


def tower(encoder: Any) -> Any:
    return getattr(encoder, "text_model", encoder)


def read(encoder: Any, tokens: torch.Tensor, clip_skip: int = 1) -> Reading:
    """Encode one column of `Family.tokenise`, without the GPU sync in transformers' forward."""
    model, ids = tower(encoder), (tokens - 1).clamp(min=0).reshape(-1, WINDOW)
    before = state = (
        model.embeddings.token_embedding(ids) + model.embeddings.position_embedding.weight
    )
    for layer in model.encoder.layers[: len(model.encoder.layers) + 1 - clip_skip]:
        before = state
        state = state + _attend(layer.self_attn, layer.layer_norm1(state))
        state = state + layer.mlp(layer.layer_norm2(state))
    is_present = (tokens > 0)[..., None]
    before, last = (
        each.view(*tokens.shape, -1) * is_present
        for each in (before, model.final_layer_norm(state))
    )
    end = (tokens == _END_MARK + 1).int().argmax(1)
    return Reading(before, last, last.take_along_dim(end[:, None, None], dim=1)[:, 0])


def _attend(layer: Any, state: torch.Tensor) -> torch.Tensor:
    qkv = (
        project(state).unflatten(-1, (-1, layer.head_dim))
        for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    output: torch.Tensor = layer.out_proj(attend(*qkv, is_causal=True))
    return output


def tokens_cut(tokenizer: Any, caption: str, limit: int) -> int:
    return max(0, len(_tokens(tokenizer, caption)) - limit)


def _tokens(tokenizer: Any, caption: str) -> list[int]:
    return list(tokenizer(caption, add_special_tokens=False, verbose=False).input_ids)
