"""Checks that the installed libraries work together, by training a tiny model for one step."""

import tempfile
from pathlib import Path

import diffusers
import torch
import transformers

from impasto.engine.device.policy import DTYPES, apply_policy
from impasto.engine.families import family_for
from impasto.engine.loading.loader import load
from impasto.engine.probe.inputs import nominal_settings, random_batch
from impasto.engine.tensors import stack
from impasto.engine.training.build import load_trainer
from impasto.engine.training.loss import Batch
from impasto.engine.training.trainer import AdapterTrainer
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec
from impasto.planning.plan import Plan
from impasto_backends.policy import Policy
from impasto_system.progress import SILENT


def train_one_step(policy: Policy) -> str:
    device = apply_policy(policy)
    plan = Plan(precision="fp32", attention="math", recompute=1, graph=False)
    settings = nominal_settings()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = write_random_model(family_spec("sd15"), "tiny", Path(folder))
        family, dtype = family_for(model, settings), DTYPES[plan.precision]
        parts = {name: load(model, name, device, dtype) for name in family.components.text}
        text = stack([family.encode_text(parts, "a photo of a cat")])
        trainer = load_trainer(family, plan, device, SILENT, ())
        assert isinstance(trainer, AdapterTrainer)
        before = trainer.denoiser.adapter.master.clone()
        batch = Batch.unpack(random_batch(family, 64, dtype) | text)
        result = trainer([batch], settings.train.learning_rate).read()
    if result.skipped or torch.equal(before, trainer.denoiser.adapter.master):
        raise ArithmeticError("the step left the adapter as it was")
    return f"diffusers {diffusers.__version__}, transformers {transformers.__version__}"
