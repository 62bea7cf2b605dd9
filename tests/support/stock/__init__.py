"""How the conformance suite drives stock diffusers. A family that differs has a module here."""

import importlib
import inspect
import re

import diffusers
import torch

from impasto.models.specs import family_specs


class Stock:
    # The variants that behave differently, and so go through the suite as well.
    variants = ()
    # A clip's frames, for a video model.
    frames = 1
    # The steps of the picture that is compared.
    steps = 4

    def __init__(self, rig):
        self.rig, self.spec = rig, rig.model.spec

    def pipeline(self):
        """With the scheduler that our samples use, as a user would swap it in."""
        model, family = self.rig.model, self.rig.family
        absent = {name: None for name, entry in model.index.items() if isinstance(entry, list)}
        absent = {name: None for name in absent if name not in self.spec.components.names()}
        cls = getattr(diffusers, model.index["_class_name"])
        pipeline = cls.from_pretrained(model.path, **absent)
        ours = family.process.scheduler(4, family.latent_shape(128, 64))
        pipeline.scheduler = type(ours).from_config(model.config("scheduler"))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def request(self, prompt, source):
        """`source` is a PIL picture of the samples' size, for a model that needs one."""
        sample = self.rig.settings.sample
        return {
            "prompt": prompt,
            "width": sample.width,
            "height": sample.height,
            "guidance_scale": sample.guidance,
        }

    def draw(self, pipeline, prompt, source, seed):
        """Frames as `T, H, W, 3`, from 0 to 1."""
        output = pipeline(
            **self.request(prompt, source),
            num_inference_steps=self.rig.settings.sample.steps,
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
        )
        frames = torch.tensor(output[0][0])
        return frames if frames.ndim == 4 else frames[None]

    def record_calls(self, module, calls):
        def record(_, args, kwargs, output):
            signature = inspect.signature(type(module).forward)
            named = signature.bind_partial(module, *args, **kwargs).arguments
            named |= named.pop("added_cond_kwargs", None) or {}
            tensors = {name: value for name, value in named.items() if torch.is_tensor(value)}
            calls.append(tensors | {"prediction": output[0]})

        module.register_forward_hook(record, with_kwargs=True)

    def compare_calls(self, calls, stock_calls):
        """Ours are one to a step; with guidance, a batch of the prompt and then the empty one."""
        assert len(calls) == len(stock_calls) == self.rig.settings.sample.steps
        for ours, stock in zip(calls, stock_calls, strict=True):
            assert ours.keys() == stock.keys()
            for name, value in ours.items():
                # The stock batch has the empty prompt first.
                value = value.flip(0) if len(value) == 2 else value
                assert_matches(value, stock[name].float().expand_as(value), name)

    def reconstruct(self, autoencoder, pixels):
        return autoencoder(pixels[:, :, 0]).sample.unsqueeze(2)

    def load_adapter(self):
        """Each denoiser with our exported file loaded as "ours", by its weights' prefix."""
        path, pipeline = self.rig.run.adapter("tiny"), self.pipeline()
        pipeline.load_lora_weights(path.parent, weight_name=path.name, adapter_name="ours")
        return {"": getattr(pipeline, self.spec.components.denoiser)}


def assert_matches(value, wanted, name):
    scale = wanted.abs().max().item()
    torch.testing.assert_close(value.float(), wanted.float(), rtol=0, atol=1e-4 * scale, msg=name)


def stock_class(family):
    name = f"{__name__}.{re.sub('/.*', '', family).replace('-', '_')}"
    return importlib.import_module(name).STOCK if importlib.util.find_spec(name) else Stock


def stock_for(rig):
    return stock_class(rig.model.spec.name)(rig)


def families_and_variants():
    return [
        name
        for family in family_specs()
        for name in (family, *(f"{family}/{each}" for each in stock_class(family).variants))
    ]
