import functools

import diffusers
import torch

from tests.support.stock import Stock


def without_sound(forward, **named):
    """Call diffusers' forward with a token of sound, which the video is kept from seeing."""
    config, like = forward.__self__.config, named["hidden_states"]
    sound = {
        "audio_hidden_states": like.new_ones(len(like), 1, config.audio_in_channels),
        "audio_encoder_hidden_states": like.new_ones(
            len(like), 1, config.audio_cross_attention_dim
        ),
    }
    timing = {"audio_num_frames": 1, "sigma": named["timestep"]}
    # The publisher's code marks the first latent frame, which diffusers leaves to its caller.
    is_first = torch.arange(like.shape[1]) < named["height"] * named["width"]
    timing["video_keyframes_mask"] = is_first.expand(len(like), -1)[..., None]
    return forward(**sound | timing | named | {"isolate_modalities": True})


class Mute(diffusers.AutoencoderKLLTX2Audio):
    def decode(self, *_, **__):
        return (None,)


class StockLtx2(Stock):
    variants = ("2.5",)
    frames = 9

    def pipeline(self):
        pipeline = diffusers.LTX2Pipeline.from_pretrained(
            self.rig.model.path, audio_vae=None, vocoder=None
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def draw(self, pipeline, prompt, source, seed):
        pipeline.audio_vae = Mute(base_channels=128, ch_mult=(1,), num_res_blocks=1)
        pipeline.vocoder = lambda _: None
        transformer = pipeline.transformer
        transformer.forward = functools.partial(without_sound, transformer.forward)
        return super().draw(pipeline, prompt, source, seed)

    def request(self, prompt, source):
        settings = self.rig.settings
        clip = {"num_frames": settings.sample.frames, "frame_rate": settings.data.fps}
        # Plain CFG, as in ComfyUI's workflows.
        plain = {"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
        plain |= {f"audio_{name}": value for name, value in plain.items()}
        return super().request(prompt, source) | clip | plain

    def record_calls(self, module, calls):
        def record(_, args, named, output):
            names = "hidden_states", "encoder_hidden_states", "timestep"
            calls.append({name: named[name] for name in names} | {"prediction": output[0]})

        module.register_forward_hook(record, with_kwargs=True)

    def reconstruct(self, autoencoder, pixels):
        return autoencoder(pixels).sample


STOCK = StockLtx2
