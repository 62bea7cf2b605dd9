"""Draws, with the base model, the pictures that a slider without any of its own is trained on."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from impasto.dataset.examples.training_set import Example
from impasto.engine.encoding.cache import Key, Peers
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.sampling.denoising import Request, SamplingOom, denoise
from impasto.engine.tensors import Tensors
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.trainer import Evaluator
from impasto_system.progress import Reporter


def draw_examples(
    denoiser: Denoiser,
    inputs: Inputs,
    examples: Sequence[Example],
    reporter: Reporter,
    peers: Peers | None,
) -> None:
    """Cache the latents of the examples that have no file. They are drawn as samples are."""
    sample = inputs.family.settings.sample
    requests: dict[Key, Request] = {
        (each.digest,): Request(
            each.captions[0], each.seed, sample.steps, each.framing.bucket, 1, sample.guidance or 0
        )
        for each in examples
        if each.seed is not None
    }

    def draw(missing: Sequence[Key]) -> Iterator[tuple[Key, Tensors]]:
        def report(share_done: float) -> None:
            done = int(share_done * len(missing))
            reporter.progress("Drawing pictures to train on", done, len(missing))

        # Not the trainer itself, whose batch limit must see the VRAM that training leaves free.
        latents = denoise(Evaluator(denoiser), inputs, [requests[key] for key in missing], report)
        with denoiser.as_base_model(), contextlib.closing(latents):
            for key, latent in zip(missing, latents, strict=True):
                yield key, {"latent": latent.float().cpu()}

    try:
        inputs.latents.drawn.fill(list(requests), draw, reporter, peers)
    except SamplingOom:
        # The plan is to blame, and not the samples' size, so a leaner one is called for.
        raise torch.OutOfMemoryError("Out of memory while drawing pictures to train on.") from None
