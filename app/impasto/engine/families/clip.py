"""CLIP reads 77 tokens at a time, so longer captions are encoded in chunks and joined."""

from typing import Any

import torch

_CHUNK = 75
_MOST_CHUNKS = 8


def encode_chunks(tokenizer: Any, encoder: Any, caption: str) -> Any:
    """The encoder's output, with one row for each chunk."""
    tokens = _tokens(tokenizer, caption)[: _CHUNK * _MOST_CHUNKS]
    rows = []
    for start in range(0, max(1, len(tokens)), _CHUNK):
        chunk = tokens[start : start + _CHUNK]
        padding = [tokenizer.pad_token_id] * (_CHUNK - len(chunk))
        rows.append([tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding])
    return encoder(torch.tensor(rows, device=encoder.device), output_hidden_states=True)


def tokens_cut(tokenizer: Any, caption: str) -> int:
    return max(0, len(_tokens(tokenizer, caption)) - _CHUNK * _MOST_CHUNKS)


def _tokens(tokenizer: Any, caption: str) -> list[int]:
    return list(tokenizer(caption, add_special_tokens=False, verbose=False).input_ids)
