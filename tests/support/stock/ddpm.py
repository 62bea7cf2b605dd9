import diffusers
from diffusers.loaders import PeftAdapterMixin
from safetensors.torch import load_file

from tests.support.stock import Stock


class _WithAdapters(diffusers.UNet2DModel, PeftAdapterMixin):
    pass


class Ddpm(Stock):
    def request(self, prompt, source):
        return {}

    def pipeline(self):
        pipeline = diffusers.DDIMPipeline.from_pretrained(self.rig.model.path)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def load_adapter(self):
        module = _WithAdapters.from_pretrained(self.rig.model.folder_of("unet"))
        weights = load_file(self.rig.run.adapter("tiny"))
        module.load_lora_adapter(weights, prefix="unet", adapter_name="ours")
        return {"": module}


STOCK = Ddpm
