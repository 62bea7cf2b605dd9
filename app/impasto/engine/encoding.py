"""The stages before training. Each loads its encoders only if the cache lacks something."""

import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, pad

from impasto.catalog.plan import Plan
from impasto.dataset.buckets import read_framed
from impasto.dataset.masks import read_framed_mask
from impasto.dataset.pictures import READER_VERSION
from impasto.dataset.threads import map_in_threads
from impasto.dataset.training_set import Example
from impasto.engine.apply_policy import DTYPES
from impasto.engine.cache import Cache
from impasto.engine.families.base import Family
from impasto.engine.loading import load, release_memory
from impasto.engine.memory.placement import Placement, longest_stack
from impasto.engine.memory.shortage import surviving_shortage
from impasto.engine.tensors import Tensors, all_finite
from impasto_common.errors import ImpastoError
from impasto_common.progress import Reporter


class CacheEntryLost(ImpastoError):
    def __init__(self) -> None:
        super().__init__(
            "Part of the cache was deleted or damaged during the run.",
            "The next start makes it again.",
        )


class Encoders:
    """Components on the card, which widen to fp32 if a narrower type overflows in them."""

    def __init__(
        self,
        family: Family,
        names: Sequence[str],
        device: torch.device,
        dtype: torch.dtype,
        placement: Placement | None = None,
    ) -> None:
        self._family, self._names, self.device, self.dtype = family, names, device, dtype
        self._placement = placement
        self._parts: dict[str, Any] | None = None

    def cache(self, kind: str, *shaped_by: object) -> Cache:
        model, version = self._family.model, self._family.encoding_version
        encoder = model.spec.name, version, model.fingerprint(tuple(self._names))
        return Cache(kind, encoder, self.device.type, str(self.dtype), *shaped_by)

    @torch.no_grad()
    def run(self, encode: Callable[[dict[str, Any]], Tensors], what: str) -> Tensors:
        if self._parts is None:
            model = self._family.model
            self._parts = {
                name: load(model, name, self.device, self.dtype, self._placement)
                for name in self._names
            }
        encoded = encode(self._parts)
        if all_finite(encoded):
            return {name: tensor.cpu() for name, tensor in encoded.items()}
        if self.dtype == torch.float32:
            raise ImpastoError(
                f"The model's {self._names[-1]} gives values that are not finite for {what}.",
                "Its weights are damaged. Download or copy the model again.",
            )
        self.unload()
        self.dtype = torch.float32
        return self.run(encode, what)

    def unload(self) -> None:
        if self._parts is not None:
            self._parts = None
            release_memory(self.device)


class Texts:
    """Encoded captions. None stands for no caption."""

    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, self._dtype = family, DTYPES[plan.precision]
        streamed = Placement(find_blocks=longest_stack, stream=1, overlap=plan.overlap)
        placement = streamed if plan.stream_text else None
        self._encoders = Encoders(family, family.components.text, device, self._dtype, placement)
        self._cache = self._encoders.cache("text")
        self._lengths: dict[str, int] = {}

    def prepare(self, captions: Iterable[str], reporter: Reporter) -> None:
        if not self._family.components.text:
            return
        wanted, missing = list(dict.fromkeys(["", *captions])), []
        for done, caption in enumerate(wanted):
            reporter.progress("Checking the cache", done, len(wanted))
            if entry := self._cache.get(caption):
                self._lengths[caption] = len(entry["text"])
            else:
                missing.append(caption)
        for done, caption in enumerate(missing):
            reporter.progress("Encoding captions", done, len(missing))
            encode = functools.partial(self._family.encode_text, caption=caption)
            entry = self._encoders.run(encode, repr(textwrap.shorten(caption, 60)))
            self._cache.put(caption, entry)
            self._lengths[caption] = len(entry["text"])
        self._encoders.unload()
        if missing:
            reporter.progress("Encoding captions", len(missing), len(missing))

    def padded_length(self, captions: Iterable[str | None]) -> int | None:
        """The longest of them, or None if all are alike and so need no mask."""
        lengths = {self._lengths.get(caption or "", 0) for caption in captions}
        return max(lengths) if len(lengths) > 1 else None

    def get(self, caption: str | None, padded_length: int | None = None) -> Tensors:
        if not self._family.components.text:
            return {}
        if (entry := self._cache.get(caption or "")) is None:
            raise CacheEntryLost
        if caption is None:
            entry = self._family.unconditional(entry)
        entry = {name: tensor.to(self._dtype) for name, tensor in entry.items()}
        if padded_length:
            length = len(entry["text"])
            entry["text"] = pad(entry["text"], (0, 0, 0, padded_length - length))
            entry["text_mask"] = torch.arange(padded_length) < length
        return entry


class Latents:
    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, dtype = family, DTYPES[plan.precision]
        self._name = family.components.autoencoder or ""
        names = [self._name] if self._name else []
        self._encoders = Encoders(family, names, device, dtype if names else torch.float32)
        self._is_tiled = plan.tile_autoencoder and bool(names)
        self._cache = self._encoders.cache("latents", READER_VERSION, self._is_tiled)

    def prepare(self, views: Iterable[tuple[Example, bool]], reporter: Reporter) -> None:
        """A view is a picture, and whether it is mirrored."""
        wanted, missing = {_key(*view): view for view in views}, []
        for done, (key, view) in enumerate(wanted.items()):
            reporter.progress("Checking the cache", done, len(wanted))
            if self._cache.get(key) is None:
                missing.append(view)
        read = map_in_threads(
            lambda view: (view, _pixels(*view), self._mask(*view)), missing, threads=4
        )
        for done, (view, pixels, mask) in enumerate(read):
            reporter.progress("Encoding pictures", done, len(missing))
            entry = self._encoders.run(functools.partial(self._encode, pixels), str(view[0].file))
            self._cache.put(_key(*view), entry | mask)
        self._encoders.unload()
        if missing:
            reporter.progress("Encoding pictures", len(missing), len(missing))

    def get(self, example: Example, mirrored: bool) -> Tensors:
        """`latent`, and at its size the picture's `mask` if it has one."""
        if (entry := self._cache.get(_key(example, mirrored))) is None:
            raise CacheEntryLost
        return entry

    def _mask(self, example: Example, mirrored: bool) -> Tensors:
        if example.mask is None:
            return {}
        size = self._family.latent_shape(*example.framing.bucket)[2:]
        mask = torch.from_numpy(np.array(read_framed_mask(example)))[None, None] / 255
        mask = adaptive_avg_pool2d(mask, (size[0], size[1]))
        return {"mask": mask.flip(-1) if mirrored else mask}

    def _encode(self, pixels: torch.Tensor, parts: dict[str, Any]) -> Tensors:
        if self._name and not self._is_tiled:
            # Widening to fp32 takes twice the memory that was planned for.
            with surviving_shortage():
                return self._encode_as_set(pixels, parts)
            self._is_tiled = True
        if self._is_tiled:
            self._family.use_small_tiles(parts[self._name])
        return self._encode_as_set(pixels, parts)

    def _encode_as_set(self, pixels: torch.Tensor, parts: dict[str, Any]) -> Tensors:
        pixels = pixels.to(self._encoders.device).div(127.5).sub(1).to(self._encoders.dtype)
        return {"latent": self._family.encode_media(parts.get(self._name), pixels)[0]}


def list_cut_captions(family: Family, examples: Sequence[Example], reporter: Reporter) -> None:
    model, cpu = family.model, torch.device("cpu")
    names = [name for name in family.components.text if not model.has_weights(name)]
    tokenizers = {name: load(model, name, cpu, torch.float32) for name in names}
    for example in examples:
        if cut := max(family.tokens_cut(tokenizers, caption) for caption in example.captions):
            reporter.notice(
                f"The caption of {example.file} is too long for {model.spec.title}: "
                f"its last {cut} tokens are not used."
            )


def _key(example: Example, mirrored: bool) -> tuple[object, ...]:
    return example.digest, example.mask_digest, dataclasses.astuple(example.framing), mirrored


def _pixels(example: Example, mirrored: bool) -> torch.Tensor:
    pixels = torch.from_numpy(np.array(read_framed(example.file, example.framing)))
    pixels = pixels.permute(2, 0, 1)[None, :, None]
    return (pixels.flip(-1) if mirrored else pixels).contiguous()
