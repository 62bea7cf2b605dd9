import diffusers
import torch
from transformers import AutoTokenizer, ProcessorMixin

from tests.support.stock import Stock, assert_matches


class Processor(ProcessorMixin):
    """Qwen3-VL's processor for text alone. The real one needs torchvision."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def __call__(self, text, **options):
        return self.tokenizer(text, **options)

    def apply_chat_template(self, chat, **options):
        return [self.tokenizer.apply_chat_template(chat, **options)]


def on_white(rgba):
    """From 0 to 1, with the channels last."""
    return rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:]


def stock_forward(forward, hidden_states, encoder_hidden_states, img_shapes, **named):
    """Call diffusers' forward with the arguments of ours."""
    (batch, words, _), tokens = encoder_hidden_states.shape, hidden_states.shape[1]
    slots = (torch.arange(words + tokens // 4) >= words).expand(batch, -1)
    shapes = {"img_shapes": [[(1, *img_shapes)]], "img_mask": slots}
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
        return {"true_cfg_scale": request.pop("guidance_scale"), "negative_prompt": ""} | request

    def draw(self, pipeline, prompt, source, seed):
        return on_white(super().draw(pipeline, prompt, source, seed))

    def compare_calls(self, calls, stock_calls):
        """At its first step the stock model returns the text's tokens too."""
        assert len(calls) == len(stock_calls) == self.rig.settings.sample.steps
        for ours, stock in zip(calls, stock_calls, strict=True):
            stock["prediction"] = stock["prediction"][:, -ours["prediction"].shape[1] :]
            for name in ("hidden_states", "encoder_hidden_states", "timestep", "prediction"):
                assert_matches(ours[name], stock[name], name)

    def reconstruct(self, autoencoder, pixels):
        rgba = autoencoder(torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)).sample
        return on_white(rgba.movedim(1, -1) / 2 + 0.5).movedim(-1, 1) * 2 - 1


STOCK = QwenImage21Stock
