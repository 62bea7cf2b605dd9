from types import SimpleNamespace
from unittest import mock

import diffusers
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise, decoders, encoders
from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import (
    MiniMaxH3CoreDenoiseStep,
)
from transformers import Qwen2Tokenizer, Qwen3VLConfig, Qwen3VLModel

from tests.support.stock import Stock, assert_matches


def stock_forward(forward, video, sound, text, times, text_mask):
    """Call diffusers' forward for one clip, with the sequence that its pipeline would lay out."""
    (frames, rows, columns), tags = video.shape[1:4], torch.ones(text.shape[1])
    places, tags, *indices, _, _ = before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        tags, frames, 2 * rows, 2 * columns, sound.shape[1] // 2, (1, 2, 2), 2, 2, 0
    )
    inputs = video.flatten(1, 3), sound, text, times[0], (tags == 2).long(), tags, places
    return forward(*inputs, *indices).sample.view(video.shape)


class StockMiniMaxH3(Stock):
    frames = 22

    def pipeline(self):
        steps = {
            "text": encoders.MiniMaxH3TextEncoderStep(),
            "denoise": MiniMaxH3CoreDenoiseStep(),
            "decode": decoders.MiniMaxH3VideoDecodeStep(),
        }
        blocks = diffusers.modular_pipelines.SequentialPipelineBlocks.from_blocks_dict(steps)
        pipeline, path = diffusers.MiniMaxH3ModularPipeline(blocks), self.rig.model.path
        pipeline.update_components(
            transformer=diffusers.MiniMaxH3Transformer3DModel.from_pretrained(path / "transformer"),
            vae=diffusers.AutoencoderKLMiniMaxH3.from_pretrained(path / "vae"),
            scheduler=diffusers.MiniMaxH3Scheduler(shift=12),
            audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3),
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def record_calls(self, module, calls):
        """The stock pipeline would draw a sound, so it is given the rows that we had."""

        def give_sound(_, args, named):
            sound = self.sounds.pop(0)
            assert sound.shape == named["audio_hidden_states"].shape
            return args, named | {"audio_hidden_states": sound}

        def record_ours(_, args, named, output):
            self.sounds.append(named["sound"])
            calls.append((named["text"], named["times"].unique(), output.flatten(1, 3)))

        def record_stock(_, args, named, output):
            calls.append((named["encoder_hidden_states"], named["timestep"], output[0]))

        if module is self.rig.denoiser.module:
            self.sounds = []
            module.register_forward_hook(record_ours, with_kwargs=True)
        else:
            module.register_forward_pre_hook(give_sound, with_kwargs=True)
            module.register_forward_hook(record_stock, with_kwargs=True)

    def compare_calls(self, calls, stock_calls):
        assert len(calls) == len(stock_calls) == self.rig.settings.sample.steps
        for ours, stock in zip(calls, stock_calls, strict=True):
            for name, *pair in zip(("text", "times", "prediction"), ours, stock, strict=True):
                assert_matches(*pair, name)

    def give_encoder(self, pipeline):
        path = self.rig.model.path
        config = Qwen3VLConfig.from_pretrained(path / "text_encoder")
        # It wants a layer after the last that it reads.
        config.text_config.num_hidden_layers = 51
        encoder = Qwen3VLModel.from_pretrained(path / "text_encoder", config=config).float()
        # Only the body of its encoder is called, and its processor needs torchvision.
        vars(pipeline).update(
            text_encoder=SimpleNamespace(model=encoder, config=encoder.config, dtype=encoder.dtype),
            tokenizer=Qwen2Tokenizer.from_pretrained(path / "tokenizer"),
            processor=SimpleNamespace(create_mm_token_type_ids=lambda ids: [[0] * len(ids[0])]),
        )

    def draw(self, pipeline, prompt, source, seed):
        sample = self.rig.settings.sample
        self.give_encoder(pipeline)
        with mock.patch.object(type(pipeline), "min_duration", 0):
            videos = pipeline(
                prompt=prompt,
                width=sample.width,
                height=sample.height,
                num_frames=sample.frames,
                # It counts the clean end as a step.
                num_inference_steps=sample.steps + 1,
                generator=torch.Generator().manual_seed(seed),
                output_type="np",
                output="videos",
            )
        return torch.tensor(videos[0])

    def reconstruct(self, autoencoder, pixels):
        pipeline = self.pipeline()
        mean, deviation = torch.tensor([pipeline.pixel_mean, pipeline.pixel_std]).view(
            2, 3, 1, 1, 1
        )
        decoded = autoencoder(((pixels + 1) / 2 - mean) / deviation).sample
        return (decoded * deviation + mean) * 2 - 1


STOCK = StockMiniMaxH3
