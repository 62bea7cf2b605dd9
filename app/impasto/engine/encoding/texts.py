"""Caches the captions' embeddings. The text encoders are loaded only if some are missing."""

import contextlib
import functools
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from impasto.dataset.captions.text import whole_word
from impasto.dataset.examples.training_set import Example
from impasto.engine.device.policy import DTYPES
from impasto.engine.encoding.cache import Key, Peers
from impasto.engine.encoding.conditioning import ConditioningImage, normalised, source_of
from impasto.engine.encoding.encoders import Encoders, Encoding
from impasto.engine.encoding.route import Route
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, in_type
from impasto.models.single_file.parts import check_can_edit
from impasto.planning.plan import Plan
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter
from impasto_system.text import counted


class Prompt(NamedTuple):
    # None stands for no caption.
    caption: str | None
    source: ConditioningImage | None = None

    @property
    def key(self) -> Key:
        return self.caption or "", self.source.whole_key if self.source else None


def prompts_of(family: Family, examples: Iterable[Example], empty_too: bool) -> Iterator[Prompt]:
    """Yield every prompt that training on these examples can need."""
    for example in examples:
        dropped = [example.dropped_caption] if empty_too or example.dropped_caption else []
        for mirrored in {False, example.flip}:
            source = source_of(family, example, mirrored)
            yield from (Prompt(caption, source) for caption in (*example.captions, *dropped))


def tokenizer_names(family: Family) -> list[str]:
    return [name for name in family.components.text if not family.model.has_weights(name)]


class Texts:
    """Encoded captions."""

    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, self._dtype = family, DTYPES[plan.precision]
        route = Route(device, self._dtype)
        self._encoders = Encoders(family, family.components.text, route, plan.stream_text)
        # The usual layer adds nothing to the key, so that cached captions stay valid.
        skip = [clip_skip] if (clip_skip := family.settings.model.clip_skip) > 1 else []
        self._cache = self._encoders.cache("text", family.padded_tokens, *skip)
        self._lengths: dict[Key, int] = {}

    def warn_of_truncation(self, examples: Sequence[Example], reporter: Reporter) -> None:
        for example, cut in zip(examples, self._tokens_cut(examples), strict=True):
            if cut:
                reporter.notice(
                    f"The caption of {example.location} is too long for "
                    f"{self._family.model.spec.title}: its last {cut} tokens are not used."
                )

    def prepare(self, prompts: Iterable[Prompt], reporter: Reporter, peers: Peers | None) -> None:
        if not self._family.components.text:
            return
        wanted = {
            each.key: each
            for prompt in map(self._as_seen, prompts)
            for each in (prompt._replace(caption=""), prompt)
        }

        def encode(missing: Sequence[Key]) -> Iterator[tuple[Key, Tensors]]:
            return self._encode_all([wanted[key] for key in missing], reporter)

        def note_length(key: Key, entry: Tensors) -> None:
            self._lengths[key] = len(entry["text"])

        self._cache.fill(list(wanted), encode, reporter, peers, note_length)

    def padded_length(self, prompts: Iterable[Prompt]) -> int | None:
        """Return the longest prompt's length, or None if all are equal and so need no mask."""
        lengths = {self._lengths.get(self._as_seen(prompt).key, 0) for prompt in prompts}
        return max(lengths) if len(lengths) > 1 else None

    def get(self, prompt: Prompt, padded_length: int | None) -> Tensors:
        if not self._family.components.text:
            return {}
        entry = self._cache.require(self._as_seen(prompt).key)
        if prompt.caption is None:
            entry = self._family.unconditional(entry)
        entry = in_type(entry, self._dtype)
        if padded_length:
            length = len(entry["text"])
            entry["text"] = pad(entry["text"], (0, 0, 0, padded_length - length))
            entry["text_mask"] = torch.arange(padded_length) < length
        return entry

    def _tokens_cut(self, examples: Sequence[Example]) -> list[int]:
        """Count each example's lost tokens. That is cached, since tokenizers load slowly."""
        family, key = self._family, tuple(example.captions for example in examples)
        if not (examples and family.components.text):
            return [0] * len(examples)
        cache = self._encoders.cache("cuts", family.caption_tokens, family.padded_tokens)
        if entry := cache.get(key):
            return entry["cut"].tolist()
        tokenizers = self._encoders.load(tokenizer_names(family))
        cuts = [max(family.tokens_cut(tokenizers, each) for each in captions) for captions in key]
        # A full drive is reported by `prepare`, with how much room is needed.
        with contextlib.suppress(ImpastoError):
            cache.require_room(2**20, "token counts")
            cache.put(key, {"cut": torch.tensor(cuts)})
        return cuts

    def _as_seen(self, prompt: Prompt) -> Prompt:
        """Drop the source, unless the text encoder is shown it."""
        source = self._family.model.spec.source
        return prompt if source and source.shown_to_text else Prompt(prompt.caption)

    def _encode_all(
        self, prompts: Sequence[Prompt], reporter: Reporter
    ) -> Iterator[tuple[Key, Tensors]]:
        # Disk space is estimated from a short caption at first, then from those encoded so far.
        short = sum(map(math.prod, self._family.text_shapes().values())) * self._dtype.itemsize
        stored = done = 0

        def report() -> None:
            reporter.progress("Encoding captions", done, len(prompts))

        entries = self._encoders.run_all(list(map(self._encoding_of, prompts)), report)
        for prompt in prompts:
            left, each = len(prompts) - done, stored / done if done else short
            self._cache.require_room(left * each, counted(left, "caption"))
            report()
            entry = next(entries)
            yield prompt.key, entry
            stored += sum(tensor.nbytes for tensor in entry.values())
            done += 1
        self._encoders.unload()
        if prompts:
            report()

    def _encoding_of(self, prompt: Prompt) -> Encoding:
        name = repr(textwrap.shorten(prompt.caption or "", 60))
        return Encoding(name, functools.partial(self._encode, prompt))

    def _encode(self, prompt: Prompt, parts: dict[str, Any]) -> Tensors:
        if prompt.source is None:
            return self._family.encode_text(parts, prompt.caption or "")
        check_can_edit(self._family.model)
        device = self._encoders.route.device
        pixels = [normalised(each.read(), device, torch.float32) for each in prompt.source.pictures]
        return self._family.encode_instruction(parts, prompt.caption or "", *pixels)


class Tokens(Texts):
    """Tokenised captions, for a run whose text encoders work inside the step.

    With `train.method = "embedding"`, the trigger is replaced by new tokens.
    """

    def __init__(self, family: Family, plan: Plan, triggers: Sequence[str]) -> None:
        route = Route(torch.device("cpu"), torch.float32)
        super().__init__(family, route.device, plan)
        is_embedding = family.settings.train.method == "embedding"
        count = family.settings.embedding.tokens if is_embedding else 0
        self._trigger = triggers[0] if is_embedding else None
        self._words = [f"<|learned-{number}|>" for number in range(count)]
        self._encoders = Encoders(family, tokenizer_names(family), route)
        self._cache = self._encoders.cache("tokens", self._trigger, count)

    def _encode(self, prompt: Prompt, parts: dict[str, Any]) -> Tensors:
        caption = prompt.caption or ""
        if self._trigger:
            caption = whole_word(self._trigger).sub(" ".join(self._words), caption)
            for tokenizer in parts.values():
                tokenizer.add_tokens(self._words)
        return {"text": self._family.tokenise(parts, caption)}
