"""CLIP reads 77 tokens at a time, so longer captions are encoded in chunks and joined."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

_CHUNK = 75
_MOST_CHUNKS = 8
_END_MARK = 49407


class Reading(NamedTuple):
    """For each caption of a batch, with its chunks joined."""

    last_but_one: torch.Tensor
    last: torch.Tensor
    # The last state at the end of the first chunk.
    summary: torch.Tensor


def chunks(tokenizer: Any, caption: str) -> torch.Tensor:
    tokens = _tokens(tokenizer, caption)[: _CHUNK * _MOST_CHUNKS]
    rows = []
    for start in range(0, max(1, len(tokens)), _CHUNK):
        chunk = tokens[start : start + _CHUNK]
        padding = [tokenizer.pad_token_id] * (_CHUNK - len(chunk))
        rows.append([tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding])
    return torch.tensor(rows)


def encode_chunks(tokenizer: Any, encoder: Any, caption: str) -> Any:
    """The encoder's output, with one row for each chunk."""
    return encoder(chunks(tokenizer, caption).to(encoder.device), output_hidden_states=True)


def tower(encoder: Any) -> Any:
    return getattr(encoder, "text_model", encoder)


def read(encoder: Any, tokens: torch.Tensor) -> Reading:
    """Takes one column of `Family.tokenise`. transformers' own forward waits for the device."""
    model, ids = tower(encoder), (tokens - 1).clamp(min=0).reshape(-1, _CHUNK + 2)
    before = state = (
        model.embeddings.token_embedding(ids) + model.embeddings.position_embedding.weight
    )
    for layer in model.encoder.layers:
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
    query, key, value = (
        project(state).unflatten(-1, (-1, layer.head_dim)).transpose(1, 2)
        for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    output: torch.Tensor = layer.out_proj(mixed.transpose(1, 2).flatten(2))
    return output


def tokens_cut(tokenizer: Any, caption: str) -> int:
    return max(0, len(_tokens(tokenizer, caption)) - _CHUNK * _MOST_CHUNKS)


def _tokens(tokenizer: Any, caption: str) -> list[int]:
    return list(tokenizer(caption, add_special_tokens=False, verbose=False).input_ids)
