import copy
from unittest import mock

import torch
from diffusers import Ideogram4Pipeline
from diffusers.pipelines.ideogram4 import pipeline_ideogram4

from impasto.dataset.captions.structured import as_structured
from impasto.engine.families.ideogram4 import as_patches, patch_statistics
from tests.support.stock import Stock, assert_matches

# Qwen3-VL's template, for one turn of text.
TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content[0].text }}<|im_end|>\n<|im_start|>assistant\n\n"
)
# More tokens than the empty prompt has, and fewer than any other.
SHORT = 64
# The tiny encoder has three layers, and the pipeline's numbers are for 36.
tiny_layers = mock.patch.object(pipeline_ideogram4, "QWEN3_VL_ACTIVATION_LAYERS", (0, 2))


class EmptyPrompt(torch.nn.Module):
    """In place of the second transformer: the first, given the empty prompt."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, transformer, encoded):
        super().__init__()
        self.transformer, self.encoded = transformer, encoded

    def forward(self, hidden_states, timestep, **_):
        tokens, length = hidden_states.shape[1], self.encoded[0].shape[1]
        padded = torch.nn.functional.pad(hidden_states, (0, 0, length - tokens, 0))
        return (self.transformer(padded, timestep, *self.encoded).sample[:, -tokens:],)


class Ideogram4(Stock):
    def pipeline(self):
        pipeline = Ideogram4Pipeline.from_pretrained(
            self.rig.model.path, unconditional_transformer=None
        )
        pipeline.set_progress_bar_config(disable=True)
        pipeline.tokenizer.chat_template = TEMPLATE
        # The pipeline reads the latents' statistics from the VAE.
        vae, (shift, scale) = pipeline.vae, patch_statistics()
        vae.bn.running_mean, vae.bn.running_var = shift, scale**2 - vae.config.batch_norm_eps
        self.unrecorded = copy.deepcopy(pipeline.transformer)
        return pipeline

    def request(self, prompt, source):
        request = super().request(as_structured(prompt), source)
        return request | {"guidance_schedule": None, "max_sequence_length": 256}

    @tiny_layers
    def draw(self, pipeline, prompt, source, seed):
        sample = self.rig.settings.sample
        empty = pipeline.encode_prompt("", sample.height // 16, sample.width // 16, SHORT, "cpu")
        pipeline.unconditional_transformer = EmptyPrompt(self.unrecorded, empty)
        shape = self.rig.family.latent_shape(sample.width, sample.height)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        with mock.patch.object(pipeline, "prepare_latents", return_value=as_patches(noise[None])):
            return super().draw(pipeline, prompt, source, seed)

    def record_calls(self, module, calls):
        """The prompt's pass alone. The picture shows that the empty prompt's is right."""

        def record(_, args, named, output):
            if args:
                # The empty prompt, which is short, may have a pass of its own.
                if args[2].shape[1] > SHORT:
                    calls.append([args[0][0], args[1][0], args[2][0], output[0]])
            else:
                is_word, is_patch = (named["indicator"][0] == kind for kind in (3, 2))
                patches, text = named["hidden_states"][0], named["encoder_hidden_states"][0]
                time = named["timestep"][0]
                calls.append([patches[is_patch], time, text[is_word], output[0][0][is_patch]])

        module.register_forward_hook(record, with_kwargs=True)

    def compare_calls(self, calls, stock_calls):
        assert len(calls) == len(stock_calls) == self.rig.settings.sample.steps
        for ours, stock in zip(calls, stock_calls, strict=True):
            names = ("patches", "time", "text", "prediction")
            for value, wanted, name in zip(ours, stock, names, strict=True):
                assert_matches(value, wanted, name)


STOCK = Ideogram4
