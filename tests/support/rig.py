"""The engine in the test's own process, on any plan."""

import contextlib
from functools import cached_property

import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from impasto.dataset.synthetic import paint_clips
from impasto.engine import jobs
from impasto.engine.device.policy import DTYPES
from impasto.engine.encoding.inputs import Inputs
from impasto.engine.encoding.texts import Prompt, Texts
from impasto.engine.families import family_for
from impasto.engine.link import RunLink
from impasto.engine.sampling.sampler import Sampler
from impasto.engine.training.batches import Batches
from impasto.engine.training.build import load_trainer
from impasto.models.folder import ModelFolder
from impasto.planning.plan import Plan
from impasto.planning.resolve import resolve
from impasto.runs.events import EventReader
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.starting.provenance import earlier_split
from impasto.settings.config_file import write_config
from impasto.settings.overrides import merge, parse_assignments
from impasto_system.progress import SILENT

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
    ),
]
QUICK = {
    "data": {"resolution": 128},
    "train": {"steps": 4, "batch_size": 2, "learning_rate": 0.003},
    "adapter": {"rank": 4, "alpha": 3},
    "validation": {"pictures": 1},
    "save": {"every": 0, "name": "tiny", "retry_seconds": 0},
    "sample": {"every": 0, "steps": 2, "count": 1, "width": 64, "height": 64},
    "judge": {"rounds": 0, "model": "none"},
}
# Every change to captions, noise and loss that suits any model with text.
TUNED = (
    *("noise.min_timestep=100", "noise.max_timestep=950", "noise.pyramid_levels=6"),
    *("noise.offset=0.1", "noise.random_offset=true", "noise.adaptive_offset=0.01"),
    *("noise.perturbation=0.1", "noise.random_perturbation=true"),
    *("loss.function=huber", "data.tag_dropout=0.3"),
)


def data_for(spec, pictures):
    """The pictures, with clips among them or greyed copies before them if the model needs it."""
    if spec.frame_step:
        frames = spec.first_frames + spec.frame_step
        clips = pictures.with_name("clips" if frames == 5 else f"clips-of-{frames}")
        if not clips.exists():
            paint_clips(clips, 3, (128, 128), frames=frames)
        return {"folders": [pictures, clips], "frames": frames, "fps": 16}
    if spec.source and spec.source.kind == "before" and not spec.source.optional:
        before = pictures.with_name("before")
        before.mkdir(exist_ok=True)
        for file in pictures.iterdir():
            if file.suffix != ".txt":
                Image.open(file).convert("L").save(before / file.name)
        return {"folders": [{"path": pictures, "before": before}]}
    return {"folders": [pictures]}


class Captions:
    """Encoded prompts that have no source, by their text."""

    def __init__(self, texts):
        self._texts = texts

    def get(self, caption, padded_length=None):
        return self._texts.get(Prompt(caption), padded_length)

    def padded_length(self, captions):
        return self._texts.padded_length(map(Prompt, captions))


class OneAtATime(Sampler):
    def pixels(self, prompt, seed):
        (latent,) = self.latents([self.column(prompt, seed, self._settings.steps)], "Drawing")
        return self.decode(latent)


class Rig:
    def __init__(self, folder, model, pictures, assignments, device="cpu", **plan):
        layer = merge(
            {"model": {"source": str(model)}},
            QUICK,
            {
                "data": data_for(ModelFolder.open(model).spec, pictures)
                if model.is_dir()
                else {"folders": [pictures]}
            },
            parse_assignments(["data.resolution=32"] if "ddpm" in model.name else []),
            parse_assignments(assignments),
        )
        job = resolve(layer, earlier=earlier_split(RunFolder(folder)))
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
        texts.prepare(map(Prompt, captions), SILENT, None)
        return Captions(texts)

    def inputs(self, prompts=("",), data=None):
        inputs = Inputs(self.family, self.plan, self.device, self.data.triggers)
        inputs.encode(prompts, data, SILENT)
        return inputs

    def sampler(self, prompt, link):
        """And the picture that it starts from, if any."""
        inputs = self.inputs([prompt])
        source = inputs.source
        picture = source and Image.fromarray(source.read()[0, :, 0].permute(1, 2, 0).numpy())
        return OneAtATime(self.training, inputs, [prompt], link), picture

    def batches(self, same_size=False):
        return Batches(self.inputs(data=self.data), self.data, same_size, replica=0)

    @cached_property
    def training(self):
        return load_trainer(self.family, self.plan, self.device, SILENT, self.data.triggers)

    @property
    def denoiser(self):
        return self.training.denoiser

    def disturb_adapter(self):
        """A new adapter is zero, which would hide most mistakes."""
        adapter = self.denoiser.adapter
        noise = torch.randn(len(adapter.master), generator=torch.Generator().manual_seed(1))
        adapter.master.add_(0.05 * noise.to(self.device))
        adapter.sync_working_copy()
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


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def assert_static(work):
    """After a warm-up, nothing is made on the host or read back to it."""
    work()
    with Operations() as operations:
        work()
    assert not operations.seen & {"lift_fresh", "_local_scalar_dense", "nonzero"}
