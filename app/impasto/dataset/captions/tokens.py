"""Counts a caption's tokens as a model's text encoder will, from the bundled vocabularies."""

import functools
import json
import math
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from impasto.dataset.captions.text import lines_of
from impasto.models.specs import CLIP_CHUNK, family_spec
from impasto_resources import FAMILIES, VOCABULARIES
from impasto_system.text import valid_unicode

_CLIP_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


@dataclass(frozen=True, slots=True)
class TokenCount:
    tokens: int
    chunk: int  # The text encoder reads this many tokens at once; chunks do not see each other.
    limit: int

    @property
    def chunks(self) -> int:
        return max(1, math.ceil(min(self.tokens, self.limit) / self.chunk))

    @property
    def cut(self) -> int:
        """The number of tokens past the limit, which are truncated."""
        return max(0, self.tokens - self.limit)


def count_tokens(caption: str, family: str) -> TokenCount | None:
    """Count tokens. Return None if the family has no text encoder or no bundled vocabulary.

    The first call for a vocabulary loads it, which takes a moment.
    """
    kind = _encoder_of(family)
    if kind is None:
        return None
    tokens = len(_tokenizer(kind).encode(valid_unicode(" ".join(lines_of(caption)))))
    limit = family_spec(family).caption_tokens
    return TokenCount(tokens, chunk=CLIP_CHUNK if kind == "CLIP" else limit, limit=limit)


@functools.cache
def _encoder_of(family: str) -> str | None:
    spec = family_spec(family)
    if not spec.has_own_vocabulary:
        return None
    index = json.loads((FAMILIES / spec.name / "configs" / "model_index.json").read_bytes())
    kinds = {index[name][1].partition("Tokenizer")[0] for name in spec.components.text}
    # In a model with both T5 and CLIP, T5 reads the whole caption.
    return next((kind for kind in ("T5", "CLIP") if kind in kinds), None)


@functools.cache
def _tokenizer(kind: str) -> Tokenizer:
    folder = VOCABULARIES / kind.lower()
    if kind == "T5":  # T5's end token counts against the limit, and this tokenizer adds it.
        tokenizer: Tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    vocabulary, merges = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = Tokenizer(models.BPE.from_file(vocabulary, merges, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_CLIP_WORD), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.add_special_tokens(["<|startoftext|>", "<|endoftext|>"])
    return tokenizer
