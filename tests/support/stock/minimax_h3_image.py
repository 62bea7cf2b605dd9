from types import SimpleNamespace

import diffusers
import peft
import torch
from diffusers.loaders import MiniMaxH3LoraLoaderMixin
from diffusers.modular_pipelines.minimax_h3_image import before_denoise

from tests.support.stock.minimax_h3 import StockMiniMaxH3

(_GRID,) = before_denoise.MiniMaxH3ImageSetTimestepsStep().expected_configs
LEVELS = _GRID.default[:-1]


def stock_forward(forward, picture, text, level, text_mask):
    """Call diffusers' forward for one picture, with the sequence that its pipeline lays out."""
    (rows, columns), tags = picture.shape[2:4], torch.ones(text.shape[1])
    places, tags, *indices, _ = before_denoise.build_image_packed_sequence(
        tags, [], 2 * rows, 2 * columns, (1, 2, 2), 0
    )
    step = max(n for n, each in enumerate(LEVELS) if each >= level.item() - 1e-6)
    inputs = picture.flatten(1, 3), text, 1 - level, torch.zeros_like(tags), tags, places
    # The other heads get gradients of zero, as ours do, and not none.
    idle = sum(each.sum() for each in forward.__self__.pdd_proj_out.parameters())
    return forward(*inputs, *indices, step).sample.view(picture.shape) + 0 * idle


class StockMiniMaxH3Image(StockMiniMaxH3):
    frames = 1
    steps = len(LEVELS)

    def pipeline(self):
        pipeline, path = diffusers.MiniMaxH3ImageModularPipeline(), self.rig.model.path
        pipeline.update_components(
            transformer=diffusers.MiniMaxH3ImageTransformer2DModel.from_pretrained(
                path / "transformer"
            ),
            vae=diffusers.AutoencoderKLMiniMaxH3Image.from_pretrained(path / "vae"),
            scheduler=diffusers.MiniMaxH3Scheduler(
                shift_provided_sigmas=False, euler_update_form="velocity"
            ),
        )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def record_calls(self, module, calls):
        def record_ours(_, args, named, output):
            calls.append((named["text"], 1 - named["level"], output.flatten(1, 3)))

        def record_stock(_, args, named, output):
            calls.append((named["encoder_hidden_states"], named["timestep"], output[0]))

        is_ours = module is self.rig.denoiser.module
        module.register_forward_hook(record_ours if is_ours else record_stock, with_kwargs=True)

    def draw(self, pipeline, prompt, source, seed):
        sample = self.rig.settings.sample
        self.give_encoder(pipeline)
        images = pipeline(
            prompt=prompt,
            width=sample.width,
            height=sample.height,
            min_generation_area=1024,
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
            output="images",
        )
        # It rounds down to 8 bits, so the middle of that step is the best guess at the picture.
        return torch.tensor(images) + 0.5 / 255

    def reconstruct(self, autoencoder, pixels):
        def one_frame(clip):
            return SimpleNamespace(sample=autoencoder(clip[:, :, 0]).sample.unsqueeze(2))

        return super().reconstruct(one_frame, pixels)

    def load_adapter(self):
        """Its pipeline has no loader, so H3's reads the file, and peft applies it."""
        path, module = self.rig.run.adapter("tiny"), self.pipeline().transformer
        weights = MiniMaxH3LoraLoaderMixin.lora_state_dict(path.parent, weight_name=path.name)
        weights = {name.removeprefix("transformer."): each for name, each in weights.items()}
        ranks = {n.removesuffix(".lora_A.weight"): len(w) for n, w in weights.items() if "_A" in n}
        config = peft.LoraConfig(target_modules=[*ranks], rank_pattern=ranks, alpha_pattern=ranks)
        peft.inject_adapter_in_model(config, module, "ours")
        assert not peft.set_peft_model_state_dict(module, weights, "ours").unexpected_keys
        return {"": module}


STOCK = StockMiniMaxH3Image
