"""One sample on its way from noise to a latent."""

from collections import deque
from collections.abc import Callable

import torch

from impasto.dataset.examples.buckets import Framing
from impasto.engine.encoding.conditioning import with_known_frames
from impasto.engine.encoding.stages import Prompt, Texts
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors


class Denoising:
    """It can be left and taken up again, after a change of expert or a shortage of memory."""

    def __init__(
        self,
        family: Family,
        texts: Texts,
        prompt: Prompt,
        conditioning: Tensors,
        seed: int,
        steps: int,
    ) -> None:
        settings = family.settings.sample
        size = settings.width, settings.height
        self._family, self._scale = family, settings.guidance or 0
        is_single = family.has_distilled_guidance or self._scale <= 1
        prompts = [prompt] if is_single else [prompt, prompt._replace(caption=None)]
        length = texts.padded_length(prompts)
        shared = family.picture_conditioning(Framing(size, size, (0, 0))) | conditioning
        if family.has_distilled_guidance:
            shared["guidance"] = torch.tensor(float(self._scale))
        self._conditions = [texts.get(each, length) | shared for each in prompts]
        self._known = conditioning.get("known")
        shape = family.latent_shape(*size, settings.frames or 1)
        self._scheduler = family.process.scheduler(steps, shape)
        self._timesteps = deque(self._scheduler.timesteps)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        noise *= getattr(self._scheduler, "init_noise_sigma", 1)
        self.latent = with_known_frames(noise, self._known)

    def advance(
        self, expert: int, predict: Callable[[list[Tensors]], torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        """Take all the steps that are this expert's."""
        rescale = getattr(self._scheduler, "scale_model_input", lambda latent, _: latent)
        while self._timesteps and self._family.expert_for(float(self._timesteps[0])) == expert:
            timestep = self._timesteps[0]
            row = {"noisy": rescale(self.latent, timestep).to(dtype), "timestep": timestep.float()}
            guess, *plain = predict([row | condition for condition in self._conditions])
            guess = self._family.guide(guess, plain[0], self._scale) if plain else guess
            latent = self._scheduler.step(guess, self._timesteps.popleft(), self.latent).prev_sample
            self.latent = with_known_frames(latent, self._known)
        return self.latent
