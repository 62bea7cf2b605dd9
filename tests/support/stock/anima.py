from unittest import mock

import diffusers
import torch
from diffusers.models.transformers import transformer_cosmos

from tests.support.stock.qwen_image import PromptByPrompt


def without_torchvision():
    """The stock denoiser resizes its padding mask with it."""
    transforms = mock.Mock()
    transforms.functional.resize = lambda mask, size, **_: torch.nn.functional.interpolate(
        mask, size
    )
    return mock.patch.object(transformer_cosmos, "transforms", transforms, create=True)


class AnimaStock(PromptByPrompt):
    def pipeline(self):
        pipeline = diffusers.AnimaAutoBlocks().init_pipeline(str(self.rig.model.path))
        pipeline.load_components()
        pipeline.set_progress_bar_config(disable=True)
        guidance = self.rig.settings.sample.guidance
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
        return pipeline

    def request(self, prompt, source):
        request = super().request(prompt, source) | {"output": ["images"]}
        del request["guidance_scale"]
        return request

    def draw(self, pipeline, prompt, source, seed):
        with without_torchvision():
            return super().draw(lambda **ask: [pipeline(**ask)["images"]], prompt, source, seed)


STOCK = AnimaStock
