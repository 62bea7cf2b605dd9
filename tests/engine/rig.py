"""The engine in the test's own process, on any plan."""

import contextlib
from functools import cached_property

import torch

from impasto.catalog.plan import Plan
from impasto.engine import jobs
from impasto.engine.apply_policy import DTYPES
from impasto.engine.batches import Batches
from impasto.engine.encoding import Latents, Texts
from impasto.engine.families import family_for
from impasto.engine.link import RunLink
from impasto.engine.sampling import Sampler
from impasto.runs.checkpoints import find_checkpoint
from impasto.runs.event_log import EventReader
from impasto.runs.folder import RunFolder
from impasto.runs.resolve import resolve
from impasto.settings.config_file import write_config
from impasto.settings.layers import merge, parse_assignments
from impasto_common.progress import SILENT

QUICK = {
    "data": {"resolution": 128},
    "train": {"steps": 4, "batch_size": 2, "learning_rate": 0.003},
    "adapter": {"rank": 4, "alpha": 3},
    "validation": {"pictures": 1},
    "save": {"every": 0, "name": "tiny", "retry_seconds": 0},
    "sample": {"every": 0, "steps": 2, "count": 1, "width": 64, "height": 64},
}


class Rig:
    def __init__(self, folder, model, pictures, assignments, device="cpu", **plan):
        layer = merge(
            {"model": {"source": str(model)}, "data": {"folders": [str(pictures)]}},
            QUICK,
            parse_assignments(["data.resolution=32"] if "ddpm" in model.name else []),
            parse_assignments(assignments),
        )
        job = resolve(layer)
        self.settings, self.model, self.data = job.settings, job.model, job.data
        self.family = family_for(job.model, job.settings)
        self.device = torch.device(device)
        plain = {"precision": "fp32", "attention": "math", "recompute": 0, "graph": False}
        self.plan = Plan(**plain | plan)
        self.dtype = DTYPES[self.plan.precision]
        self.run = RunFolder(folder)
        write_config(self.run.config, self.settings)

    def train(self, on_event=None):
        """`on_event` is given each event and the link, and may ask the link for a pause."""
        with contextlib.closing(RunLink(self.run)) as link:
            if on_event:
                emit = link.emit
                link.emit = lambda event: (emit(event), on_event(event, link))
            jobs.train(link, self.settings, self.model, self.data, self.plan, self.device)
        return self

    def events(self, kind):
        return [event for event in EventReader(self.run.events).read() if event.kind == kind]

    def losses(self):
        return [event.loss for event in self.events("step")]

    def notices(self):
        return " ".join(event.message for event in self.events("notice"))

    def weights(self, which="last"):
        saved = find_checkpoint(self.run, which).weights()
        return {name: torch.tensor(array) for name, array in saved.items()}

    def texts(self, *captions):
        texts = Texts(self.family, self.device, self.plan)
        texts.prepare(captions, SILENT)
        return texts

    def sampler(self, prompt, link):
        return Sampler(self.denoiser, self.texts(prompt), [prompt], self.dtype, link), None

    def batches(self, same_size=False):
        examples = [*self.data.train, *self.data.validation]
        texts = self.texts(*(caption for example in examples for caption in example.captions))
        latents = Latents(self.family, self.device, self.plan)
        mirrorings = {False, self.settings.data.flip}
        latents.prepare([(e, mirrored) for e in examples for mirrored in mirrorings], SILENT)
        return Batches(self.family, self.data, texts, latents, self.dtype, same_size)

    @cached_property
    def denoiser(self):
        return jobs.load_denoiser(self.family, self.plan, self.device, SILENT)

    def disturb_adapter(self):
        """A new adapter is zero, which would hide most mistakes."""
        adapter = self.denoiser.adapter
        noise = torch.randn(len(adapter.master), generator=torch.Generator().manual_seed(1))
        adapter.master.add_(0.05 * noise.to(self.device))
        adapter.publish()
        return self

    def loss_and_gradient(self, *batches):
        adapter, total = self.denoiser.adapter, 0
        adapter.gradient.zero_()
        for batch in batches:
            loss = self.denoiser.loss(batch)
            adapter.add_gradient_of(loss)
            total += loss.detach()
        return total, adapter.gradient.clone()


def at_step(step, command):
    def on_event(event, link):
        if event.kind == "step" and event.step == step:
            link.request(command)

    return on_event


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_near(first, second, share=1e-4):
    """Within a share of the whole tensor's size, so that small values cannot pass as zero."""
    assert second.norm() > 0
    assert (first - second).norm() <= share * second.norm()
