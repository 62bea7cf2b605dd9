"""Caches the latents of images and clips. The VAE is loaded only if some are missing."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d

from impasto.dataset.examples.frames import read_framed_mask, read_frames
from impasto.dataset.examples.training_set import Example
from impasto.dataset.media.pictures import READER_VERSION
from impasto.engine.device.oom import is_oom
from impasto.engine.device.policy import DTYPES
from impasto.engine.encoding.cache import PROVISIONAL, Cache, Key, Peers
from impasto.engine.encoding.conditioning import ConditioningImage, as_pixels, normalised, source_of
from impasto.engine.encoding.encoders import Encoders, Encoding
from impasto.engine.encoding.route import Route
from impasto.engine.families.base import Family, as_references
from impasto.engine.tensors import Tensors, in_type
from impasto.planning.frozen_loras import frozen_loras
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter
from impasto_system.text import counted
from impasto_system.threads import map_in_threads


class _Task(NamedTuple):
    name: str
    latent_shape: torch.Size
    # The pixels, and what is stored beside their encoding.
    read: Callable[[], tuple[torch.Tensor, Tensors]]
    encode: Callable[[dict[str, Any], torch.Tensor], Tensors]


class Latents:
    def __init__(self, family: Family, device: torch.device, plan: Plan) -> None:
        self._family, self._dtype = family, DTYPES[plan.precision]
        self._vae = family.components.autoencoder or ""
        names = [self._vae, *family.components.vision] if self._vae else []
        route = Route.of_vae(plan, device) if names else Route(device, torch.float32)
        self._encoders = Encoders(family, names, route)
        self._is_tiled = self._plans_tiles = plan.tile_autoencoder and bool(names)
        self._cache = self._encoders.cache("latents", READER_VERSION, self._is_tiled)
        self._plan = plan

    @functools.cached_property
    def drawn(self) -> Cache:
        """The latents that the base model draws for examples with no file, by their digests."""
        family, settings = self._family, self._family.settings
        model, parts = family.model, (family.components.denoiser, *family.components.text)
        loras = [each for each in frozen_loras(settings) if each.in_samples]
        return Cache(
            "drawn",
            (model.spec.full_name, family.encoding_version, model.fingerprint(parts)),
            [(each.digests(model.spec), each.strength) for each in loras],
            (family.process.prediction, settings.model.zero_terminal_snr),
            (family.padded_tokens, settings.model.clip_skip),
            (self._plan.precision, self._plan.weights, self._plan.products),
        )

    def prepare(
        self,
        views: Iterable[tuple[Example, bool]],
        sources: Iterable[ConditioningImage],
        reporter: Reporter,
        peers: Peers | None,
    ) -> None:
        """Encode `sources`, and each (example, mirrored) view with its conditioning image."""
        wanted = {key: task for source in sources for key, task in self._of_pictures(source)}
        for view in views:
            wanted[_view_key(*view)] = self._of_view(*view)
            if source := source_of(self._family, *view):
                wanted.update(self._of_pictures(source))

        def encode(missing: Sequence[Key]) -> Iterator[tuple[Key, Tensors]]:
            values = sum(math.prod(wanted[key].latent_shape) for key in missing)
            self._cache.require_room(
                values * torch.float32.itemsize, counted(len(missing), "picture")
            )
            read = map_in_threads(lambda key: (key, wanted[key].read()), missing, threads=4)
            for done, (key, (pixels, extras)) in enumerate(read):
                reporter.progress("Encoding pictures", done, len(missing))
                call = functools.partial(self._encode, wanted[key], pixels)
                entry = self._encoders.run(Encoding(wanted[key].name, call)) | extras
                if self._is_tiled and not self._plans_tiles:
                    # Tiled after an OOM, under an untiled key, so later runs must not reuse it.
                    entry[PROVISIONAL] = torch.ones(())
                yield key, entry
            self._encoders.unload()
            if missing:
                reporter.progress("Encoding pictures", len(missing), len(missing))

        self._cache.fill(list(wanted), encode, reporter, peers)

    def get(self, example: Example, mirrored: bool) -> Tensors:
        """Return `latent`, and the image's `mask` at the latent's size if it has one."""
        if example.seed is not None:
            return self.drawn.require((example.digest,))
        return self._cache.require(_view_key(example, mirrored))

    def conditioning(self, source: ConditioningImage | None) -> Tensors:
        if source is None:
            return {}
        first, *further = (self._cache.require(_source_key(each)) for each in source.pictures)
        return in_type(first | as_references(further), self._dtype)

    def _of_view(self, example: Example, mirrored: bool) -> _Task:
        def read() -> tuple[torch.Tensor, Tensors]:
            return as_pixels(read_frames(example), mirrored), self._mask(example, mirrored)

        def encode(parts: dict[str, Any], pixels: torch.Tensor) -> Tensors:
            return {"latent": self._family.encode_media(parts.get(self._vae), pixels)[0]}

        shape = self._family.latent_shape(*example.framing.bucket, example.frames)
        return _Task(str(example.location), shape, read, encode)

    def _of_pictures(self, source: ConditioningImage) -> Iterator[tuple[Key, _Task]]:
        return ((_source_key(each), self._of_source(each)) for each in source.pictures)

    def _of_source(self, source: ConditioningImage) -> _Task:
        encode = functools.partial(self._family.encode_source, frames=source.frames)
        shape = self._family.latent_shape(*source.size, source.frames)
        return _Task(source.name, shape, lambda: (source.read(), {}), encode)

    def _mask(self, example: Example, mirrored: bool) -> Tensors:
        if example.mask is None:
            return {}
        *_, height, width = self._family.latent_shape(*example.framing.bucket, 1)
        mask = torch.from_numpy(np.array(read_framed_mask(example)))[None, None] / 255
        mask = adaptive_avg_pool2d(mask, (height, width))
        return {"mask": mask.flip(-1) if mirrored else mask}

    def _encode(self, task: _Task, pixels: torch.Tensor, parts: dict[str, Any]) -> Tensors:
        pixels = normalised(pixels, self._encoders.route.device, self._encoders.route.dtype)
        if self._vae and not self._is_tiled:
            try:
                return task.encode(parts, pixels)
            except RuntimeError as error:
                # Upcasting to fp32 takes twice the memory that was planned for.
                if not is_oom(error):
                    raise
                self._is_tiled = True
        if self._is_tiled:
            self._family.use_small_tiles(parts[self._vae])
        return task.encode(parts, pixels)


def _view_key(example: Example, mirrored: bool) -> Key:
    framing = dataclasses.astuple(example.framing)
    frames = example.window, example.frames, example.fps
    return example.content_digest, example.mask_digest, framing, mirrored, *frames


def _source_key(source: ConditioningImage) -> Key:
    return "source", source.key, source.frames
