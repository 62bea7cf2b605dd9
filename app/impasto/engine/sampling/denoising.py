"""One sample on its way from noise to a latent."""

from collections import deque
from collections.abc import Callable

import torch

from impasto.dataset.examples.buckets import Framing
from impasto.engine.encoding.conditioning import with_known_frames
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.encoding.texts import Prompt
from impasto.engine.tensors import Tensors


class Denoising:
    """A sample's scheduler and latent, which outlast a change of expert or an OOM."""

    def __init__(self, inputs: Inputs, source: Tensors, prompt: str, seed: int, steps: int) -> None:
        family, settings = inputs.family, inputs.family.settings.sample
        size = settings.width, settings.height
        self._family, self._dtype, self._scale = family, inputs.dtype, settings.guidance or 0
        uses_cfg = self._scale > 1 and not family.has_distilled_guidance
        prompts = [
            Prompt(each, inputs.source) for each in ([prompt, None] if uses_cfg else [prompt])
        ]
        length = inputs.texts.padded_length(prompts)
        shared = family.picture_conditioning(Framing(size, size, (0, 0))) | source
        if family.has_distilled_guidance:
            shared["guidance"] = torch.tensor(float(self._scale))
        self._conditions = [inputs.texts.get(each, length) | shared for each in prompts]
        self._known = source.get("known")
        shape = family.latent_shape(*size, settings.frames or 1)
        self._scheduler = family.process.scheduler(steps, shape)
        self._timesteps = deque(self._scheduler.timesteps)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        noise *= getattr(self._scheduler, "init_noise_sigma", 1)
        self._latent = with_known_frames(noise, self._known)

    def advance(
        self, expert: int, predict: Callable[[list[Tensors]], torch.Tensor]
    ) -> torch.Tensor:
        """Take all the steps that are this expert's, and return the latent."""
        rescale = getattr(self._scheduler, "scale_model_input", lambda latent, _: latent)
        while self._timesteps and self._family.expert_for(float(self._timesteps[0])) == expert:
            timestep = self._timesteps[0]
            noisy = rescale(self._latent, timestep).to(self._dtype)
            row = {"noisy": noisy, "timestep": timestep.float()}
            guess, *plain = predict([row | condition for condition in self._conditions])
            guess = self._family.guide(guess, plain[0], self._scale) if plain else guess
            stepped = self._scheduler.step(guess, self._timesteps.popleft(), self._latent)
            self._latent = with_known_frames(stepped.prev_sample, self._known)
        return self._latent
