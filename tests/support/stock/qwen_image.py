from unittest import mock

import diffusers
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from transformers import BatchFeature, Qwen2VLImageProcessorPil

from tests.support.stock import Stock, assert_matches


class PromptByPrompt(Stock):
    """A pipeline that calls its denoiser for the prompt, and again for the empty one."""

    def reconstruct(self, autoencoder, pixels):
        return autoencoder(pixels).sample

    def compare_calls(self, calls, stock_calls):
        assert 2 * len(calls) == len(stock_calls) == 2 * self.rig.settings.sample.steps
        for index, stock in enumerate(stock_calls):
            step, row = divmod(index, 2)
            ours = calls[step]
            for name in ("hidden_states", "timestep"):
                assert_matches(ours[name][row], stock[name][0], name)
            # Qwen-Image-Edit 2511 predicts nothing for its sources' tokens, which nothing reads.
            drawn = len(ours["prediction"][row]) if "2511" in self.spec.full_name else None
            assert_matches(ours["prediction"][row], stock["prediction"][0][:drawn], "prediction")
            # Both sides pad, each in its own way, and the predictions show that ours is masked.
            text, wanted = ours["encoder_hidden_states"][row], stock["encoder_hidden_states"][0]
            if "encoder_attention_mask" in stock:
                wanted = wanted[stock["encoder_attention_mask"][0]]
            assert_matches(text[: len(wanted)], wanted, "text")
            assert not text[len(wanted) :].any()


def opening_length(tokenizer, template):
    """The pipelines have it as a constant, which is right for the published vocabulary alone."""
    opening, mark, _ = template.partition("<|im_start|>user\n")
    return len(tokenizer(opening + mark).input_ids)


class QwenImageStock(PromptByPrompt):
    variants = ("edit", "edit-2511")

    def pipeline(self):
        pipeline = super().pipeline() if not self.spec.source else self._edit_pipeline()
        pipeline.prompt_template_encode_start_idx = opening_length(
            pipeline.tokenizer, pipeline.prompt_template_encode
        )
        return pipeline

    def request(self, prompt, source):
        request = super().request(prompt, source) | ({"image": source} if source else {})
        return {"true_cfg_scale": request.pop("guidance_scale"), "negative_prompt": ""} | request

    def draw(self, pipeline, prompt, source, seed):
        # The stock pipeline scales every picture before to a megapixel.
        sample = self.rig.settings.sample
        size, area = (sample.width, sample.height, None), sample.width * sample.height
        with (
            mock.patch.object(pipeline_qwenimage_edit, "calculate_dimensions", return_value=size),
            mock.patch.object(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", area),
        ):
            return super().draw(pipeline, prompt, source, seed)

    def _edit_pipeline(self):
        parts = diffusers.QwenImagePipeline.from_pretrained(self.rig.model.path).components
        pipeline = getattr(diffusers, self.rig.model.index["_class_name"])(**parts, processor=None)
        pipeline.set_progress_bar_config(disable=True)

        def without_torchvision(text, images, **options):
            picture = Qwen2VLImageProcessorPil()(images, return_tensors="pt")
            slots = ["<|image_pad|>" * (grid.prod() // 4) for grid in picture["image_grid_thw"]]
            text = [each.replace("<|image_pad|>", "%s") % tuple(slots) for each in text]
            return BatchFeature({**pipeline.tokenizer(text, **options), **picture})

        def mark_the_picture(encoder, args, kwargs):
            """transformers 4 did this itself; diffusers has yet to."""
            types = kwargs["input_ids"] == encoder.config.image_token_id
            return args, kwargs | {"mm_token_type_ids": types.to(torch.int)}

        vars(pipeline)["processor"] = without_torchvision
        pipeline.text_encoder.register_forward_pre_hook(mark_the_picture, with_kwargs=True)
        return pipeline


STOCK = QwenImageStock
