"""The stages before training. Each loads its encoders only if the cache lacks something."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, pad

from impasto.dataset.examples.frames import read_frames
from impasto.dataset.examples.training_set import Example
from impasto.dataset.folders.masks import read_framed_mask
from impasto.dataset.folders.notices import counted
from impasto.dataset.media.pictures import READER_VERSION
from impasto.engine.device.oom import surviving_oom
from impasto.engine.device.policy import DTYPES
from impasto.engine.distributed.single_process import SINGLE_PROCESS, SingleProcess
from impasto.engine.encoding.cache import Cache
from impasto.engine.encoding.conditioning import ConditioningImage, as_pixels, source_of
from impasto.engine.encoding.encoders import Encoders, Encoding
from impasto.engine.encoding.route import Route
from impasto.engine.families.base import Family
from impasto.engine.loading.loader import load
from impasto.engine.tensors import Tensors, in_type
from impasto.planning.plan import Plan
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter
from impasto_system.threads import map_in_threads

# Marks latents that were tiled only after an OOM. They serve that run, and the next encodes anew.
_MAKESHIFT = "tiled_after_oom"


class CacheEntryLost(ImpastoError):
    def __init__(self) -> None:
        super().__init__(
            "Part of the cache was deleted or damaged during the run.",
            "The next start makes it again.",
        )


class Prompt(NamedTuple):
    # None stands for no caption.
    caption: str | None
    source: ConditioningImage | None = None


class Texts:
    """Encoded captions. One that has no source can be given as it is."""

    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, self._dtype = family, DTYPES[plan.precision]
        route = Route(device, self._dtype)
        self._encoders = Encoders(family, family.components.text, route, plan.stream_text)
        self._cache = self._encoders.cache("text")
        self._lengths: dict[object, int] = {}

    def lend(self, tokenizers: dict[str, Any]) -> None:
        """A large vocabulary takes seconds to load."""
        self._encoders.lend(tokenizers)

    def prepare(
        self,
        captions: Iterable[Prompt | str],
        reporter: Reporter,
        team: SingleProcess = SINGLE_PROCESS,
    ) -> None:
        if not self._family.components.text:
            return
        wanted, missing = {}, []
        for prompt in map(self._as_seen, captions):
            for each in (prompt._replace(caption=""), prompt):
                wanted[_text_key(each)] = each
        for done, (key, prompt) in enumerate((own := team.own_part(wanted)).items()):
            reporter.progress("Checking the cache", done, len(own))
            if entry := self._cache.get(key):
                self._lengths[key] = len(entry["text"])
            else:
                missing.append(prompt)
        # The room is reckoned from a short caption, and then from those encoded so far.
        short = sum(map(math.prod, self._family.text_shapes().values())) * self._dtype.itemsize
        sizes = done = 0

        def report() -> None:
            reporter.progress("Encoding captions", done, len(missing))

        entries = self._encoders.run_all(list(map(self._encoding_of, missing)), report)
        for done, prompt in enumerate(missing):
            left = len(missing) - done
            self._cache.require_room(
                left * (sizes / done if done else short), counted(left, "caption")
            )
            report()
            entry = next(entries)
            self._cache.put(_text_key(prompt), entry)
            sizes += sum(tensor.nbytes for tensor in entry.values())
            self._lengths[_text_key(prompt)] = len(entry["text"])
        self._encoders.unload()
        if missing:
            reporter.progress("Encoding captions", len(missing), len(missing))
        for key, entry in team.other_parts(wanted, self._cache):
            self._lengths[key] = len(entry["text"])

    def padded_length(self, captions: Iterable[Prompt | str | None]) -> int | None:
        """The longest of them, or None if all are alike and so need no mask."""
        lengths = {self._lengths.get(_text_key(self._as_seen(each)), 0) for each in captions}
        return max(lengths) if len(lengths) > 1 else None

    def get(self, caption: Prompt | str | None, padded_length: int | None = None) -> Tensors:
        if not self._family.components.text:
            return {}
        prompt = self._as_seen(caption)
        entry = _prepared(self._cache, _text_key(prompt))
        if prompt.caption is None:
            entry = self._family.unconditional(entry)
        entry = in_type(entry, self._dtype)
        if padded_length:
            length = len(entry["text"])
            entry["text"] = pad(entry["text"], (0, 0, 0, padded_length - length))
            entry["text_mask"] = torch.arange(padded_length) < length
        return entry

    def _as_seen(self, caption: Prompt | str | None) -> Prompt:
        prompt = caption if isinstance(caption, Prompt) else Prompt(caption)
        source = self._family.model.spec.source
        return prompt if source and source.shown_to_text else Prompt(prompt.caption)

    def _encoding_of(self, prompt: Prompt) -> Encoding:
        name = repr(textwrap.shorten(prompt.caption or "", 60))
        return Encoding(name, functools.partial(self._encode, prompt))

    def _encode(self, prompt: Prompt, parts: dict[str, Any]) -> Tensors:
        if prompt.source is None:
            return self._family.encode_text(parts, prompt.caption or "")
        pixels = _centred(prompt.source.read(), self._encoders.route.device, torch.float32)
        return self._family.encode_instruction(parts, prompt.caption or "", pixels)


class _Task(NamedTuple):
    name: str
    # The values in its encoding.
    size: int
    # The pixels, and what is stored beside their encoding.
    read: Callable[[], tuple[torch.Tensor, Tensors]]
    encode: Callable[[dict[str, Any], torch.Tensor], Tensors]


class Latents:
    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, self._dtype = family, DTYPES[plan.precision]
        self._name = family.components.autoencoder or ""
        names = [self._name, *family.components.vision] if self._name else []
        route = Route.of_vae(plan, device) if names else Route(device, torch.float32)
        self._encoders = Encoders(family, names, route)
        self._is_tiled = self._plans_tiles = plan.tile_autoencoder and bool(names)
        self._cache = self._encoders.cache("latents", READER_VERSION, self._is_tiled)

    def prepare(
        self,
        views: Iterable[tuple[Example, bool]],
        reporter: Reporter,
        sources: Iterable[ConditioningImage] = (),
        team: SingleProcess = SINGLE_PROCESS,
    ) -> None:
        """A view is a picture or clip, and whether it is mirrored. Its source comes with it."""
        wanted = {_source_key(source): self._of_source(source) for source in sources}
        for view in views:
            wanted[_view_key(*view)] = self._of_view(*view)
            if source := source_of(self._family, *view):
                wanted[_source_key(source)] = self._of_source(source)
        missing = []
        for done, key in enumerate(own := team.own_part(wanted)):
            reporter.progress("Checking the cache", done, len(own))
            if (entry := self._cache.get(key)) is None or _MAKESHIFT in entry:
                missing.append(key)
        size = sum(wanted[key].size for key in missing) * torch.float32.itemsize
        self._cache.require_room(size, counted(len(missing), "picture"))
        read = map_in_threads(lambda key: (key, wanted[key].read()), missing, threads=4)
        for done, (key, (pixels, extras)) in enumerate(read):
            reporter.progress("Encoding pictures", done, len(missing))
            encode = functools.partial(self._encode, wanted[key], pixels)
            entry = self._encoders.run(Encoding(wanted[key].name, encode)) | extras
            if self._is_tiled and not self._plans_tiles:
                entry[_MAKESHIFT] = torch.ones(())
            self._cache.put(key, entry)
        self._encoders.unload()
        if missing:
            reporter.progress("Encoding pictures", len(missing), len(missing))
        for done, _ in enumerate(team.other_parts(wanted, self._cache)):
            reporter.progress("Collecting the other GPUs' pictures", done, len(wanted) - len(own))

    def get(self, example: Example, mirrored: bool) -> Tensors:
        """`latent`, and at its size the picture's `mask` if it has one."""
        return _prepared(self._cache, _view_key(example, mirrored))

    def conditioning(self, source: ConditioningImage | None) -> Tensors:
        if source is None:
            return {}
        return in_type(_prepared(self._cache, _source_key(source)), self._dtype)

    def _of_view(self, example: Example, mirrored: bool) -> _Task:
        def read() -> tuple[torch.Tensor, Tensors]:
            return as_pixels(read_frames(example), mirrored), self._mask(example, mirrored)

        def encode(parts: dict[str, Any], pixels: torch.Tensor) -> Tensors:
            return {"latent": self._family.encode_media(parts.get(self._name), pixels)[0]}

        shape = self._family.latent_shape(*example.framing.bucket, example.frames)
        return _Task(str(example.file), math.prod(shape), read, encode)

    def _of_source(self, source: ConditioningImage) -> _Task:
        encode = functools.partial(self._family.encode_source, frames=source.frames)
        shape = self._family.latent_shape(*source.size, source.frames)
        return _Task(source.name, math.prod(shape), lambda: (source.read(), {}), encode)

    def _mask(self, example: Example, mirrored: bool) -> Tensors:
        if example.mask is None:
            return {}
        size = self._family.latent_shape(*example.framing.bucket)[2:]
        mask = torch.from_numpy(np.array(read_framed_mask(example)))[None, None] / 255
        mask = adaptive_avg_pool2d(mask, (size[0], size[1]))
        return {"mask": mask.flip(-1) if mirrored else mask}

    def _encode(self, task: _Task, pixels: torch.Tensor, parts: dict[str, Any]) -> Tensors:
        pixels = _centred(pixels, self._encoders.route.device, self._encoders.route.dtype)
        if self._name and not self._is_tiled:
            # Widening to fp32 takes twice the memory that was planned for.
            with surviving_oom():
                return task.encode(parts, pixels)
            self._is_tiled = True
        if self._is_tiled:
            self._family.use_small_tiles(parts[self._name])
        return task.encode(parts, pixels)


def tokenizer_names(family: Family) -> list[str]:
    return [name for name in family.components.text if not family.model.has_weights(name)]


def list_cut_captions(
    family: Family, examples: Sequence[Example], reporter: Reporter
) -> dict[str, Any]:
    """Returns the tokenizers that it loaded."""
    model, cpu = family.model, torch.device("cpu")
    names = tokenizer_names(family)
    tokenizers = {name: load(model, name, cpu, torch.float32) for name in names if examples}
    for example in examples:
        if cut := max(family.tokens_cut(tokenizers, caption) for caption in example.captions):
            reporter.notice(
                f"The caption of {example.file} is too long for {model.spec.title}: "
                f"its last {cut} tokens are not used."
            )
    return tokenizers


def _prepared(cache: Cache, key: object) -> Tensors:
    if (entry := cache.get(key)) is None:
        raise CacheEntryLost
    entry.pop(_MAKESHIFT, None)
    return entry


def _text_key(prompt: Prompt) -> object:
    return (prompt.caption or "", prompt.source.key) if prompt.source else prompt.caption or ""


def _view_key(example: Example, mirrored: bool) -> tuple[object, ...]:
    key = example.digest, example.mask_digest, dataclasses.astuple(example.framing), mirrored
    return (*key, example.frames, example.fps) if example.frames > 1 else key


def _source_key(source: ConditioningImage) -> tuple[object, ...]:
    return "source", source.key, source.frames


def _centred(pixels: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return pixels.to(device).div(127.5).sub(1).to(dtype)
