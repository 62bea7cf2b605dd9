import re

import diffusers
import torch
from transformers import AutoTokenizer, BatchFeature, ProcessorMixin, Qwen2VLImageProcessorPil

from tests.support.stock import Stock, assert_matches

SLOT = "<|image_pad|>"


class Processor(ProcessorMixin):
    """Qwen3-VL's processor, without the parts that need torchvision."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder)

    def __call__(self, text, images=(), **options):
        if not images:
            return self.tokenizer(text, **options)
        shown = self.image_processor(images, return_tensors="pt")
        counts = iter(shown["image_grid_thw"].prod(1).tolist())
        text = re.sub(re.escape(SLOT), lambda _: SLOT * (next(counts) // 4), *text)
        tokens = self.tokenizer([text], **options)
        types = (tokens.input_ids == self.tokenizer.convert_tokens_to_ids(SLOT)).int()
        return BatchFeature({**tokens, **shown, "mm_token_type_ids": types})

    def apply_chat_template(self, chat, **options):
        return [self.tokenizer.apply_chat_template(chat, **options)]


def on_white(rgba):
    """From 0 to 1, with the channels last."""
    return rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]


def stock_forward(forward, hidden_states, encoder_hidden_states, img_shapes, **named):
    """Call diffusers' forward with the arguments of ours, for no references."""
    ((words, *grid),), (batch, tokens, _) = img_shapes, hidden_states.shape
    slots = (torch.arange(words + tokens // 4) >= words).expand(batch, -1)
    shapes = {"img_shapes": [[(1, *grid)]], "img_mask": slots}
    return (forward(hidden_states, encoder_hidden_states, **shapes, **named)[0][:, words:],)


class QwenImage21Stock(Stock):
    def pipeline(self):
        model = self.rig.model
        processor = Processor(model.folder_of("processor"))
        pipeline = diffusers.QwenImage21Pipeline.from_pretrained(model.path, processor=processor)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def request(self, prompt, source):
        request = super().request(prompt, source)
        if source:
            request |= {"image": source, "output_resolution": request["width"]}
        return {"true_cfg_scale": request.pop("guidance_scale"), "negative_prompt": ""} | request

    def draw(self, pipeline, prompt, source, seed):
        return on_white(super().draw(pipeline, prompt, source, seed))

    def compare_calls(self, calls, stock_calls):
        """With guidance, the stock pipeline calls for the prompt and then for the empty one."""
        assert len(calls) == self.rig.settings.sample.steps
        names = "hidden_states", "timestep", "prediction"
        rows = [row for call in calls for row in zip(*(call[name] for name in names), strict=True)]
        for ours, stock in zip(rows, stock_calls, strict=True):
            # At its first step the stock model returns the prompt's tokens too.
            stock["prediction"] = stock["prediction"][:, -len(ours[-1]) :]
            for name, value in zip(names, ours, strict=True):
                assert_matches(value, stock[name][0], name)

    def reconstruct(self, autoencoder, pixels):
        rgba = autoencoder(torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)).sample
        return on_white(rgba.movedim(1, -1) / 2 + 0.5).movedim(-1, 1) * 2 - 1


STOCK = QwenImage21Stock
