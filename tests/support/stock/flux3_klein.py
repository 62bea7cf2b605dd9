from types import SimpleNamespace

import diffusers

from tests.support.stock.flux2_klein import Flux2Klein


class Flux3Klein(Flux2Klein):
    def pipeline(self):
        blocks = diffusers.Flux3AutoBlocks()
        blocks.sub_blocks.pop("prompt_upsampler")
        pipeline = blocks.init_pipeline(str(self.rig.model.path))
        pipeline.load_components()
        pipeline.set_progress_bar_config(disable=True)
        guidance = self.rig.settings.sample.guidance
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(guidance))
        # Qwen3-VL's processor needs torchvision, and only its tokenizer is used.
        tokenizer = pipeline.tokenizer
        vars(pipeline)["tokenizer"] = SimpleNamespace(
            tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template
        )
        return pipeline

    def request(self, prompt, source):
        request = super().request(prompt, source) | {"output": ["images"]}
        del request["guidance_scale"]
        return request

    def compare_calls(self, calls, stock_calls):
        """Unlike FLUX.2's, the stock positions have no batch dimension."""
        batched = [
            {name: value[None] if name.endswith("_ids") else value for name, value in call.items()}
            for call in stock_calls
        ]
        super().compare_calls(calls, batched)

    def draw(self, pipeline, prompt, source, seed):
        return super().draw(lambda **ask: [pipeline(**ask)["images"]], prompt, source, seed)


STOCK = Flux3Klein
