"""Each step records the loss of each of its pictures."""

import pytest
import torch

from impasto.engine.training.loss import Batch, weighted_loss
from impasto.runs.events import picture_key
from impasto.runs.starting.provenance import read_pictures

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_row_has_the_loss_of_the_picture_that_it_names(rig, method):
    rig = rig("sd15", "train.steps=1", "train.accumulation=3", f"train.method={method}")
    inputs, expected = rig.inputs(data=rig.data), []
    for batch in rig.batches().training(1):
        errors = (rig.denoiser.predict(batch.inputs) - batch.target).square().flatten(1).mean(1)
        for row, error in enumerate(errors.tolist()):
            timestep = batch.inputs["timestep"][row].item()
            (example,) = [
                each
                for each in rig.data.train
                if _is_noised(rig, inputs.latents.get(each, False)["latent"], batch, row, timestep)
            ]
            key = picture_key(example.content_digest, example.captions[0])
            expected.append((key, timestep, pytest.approx(error, rel=1e-3)))
    (step,) = rig.train().events("step")
    assert [tuple(row) for row in step.rows] == expected
    assert {row.picture for row in step.rows} < {
        picture_key(each.content_digest, each.caption) for each in read_pictures(rig.run)
    }


def _is_noised(rig, latent, batch, row, timestep):
    noise, noisy = batch.target[row], batch.inputs["noisy"][row]
    return latent.shape == noise.shape and torch.allclose(
        rig.family.process.add_noise(latent, noise, timestep).latent, noisy
    )


def test_a_row_without_its_caption_is_left_out(rig):
    steps = rig("sd15", "data.caption_dropout=0.5", "train.batch_size=1", "train.steps=8").train()
    assert {len(step.rows) for step in steps.events("step")} == {0, 1}


def test_neither_a_mask_nor_a_weight_makes_a_row_look_easy():
    masks = torch.tensor([[1.0, 1, 1, 1], [1, 0, 0, 0]]).view(2, 1, 1, 2, 2)
    target, weight = torch.full((2, 3, 1, 2, 2), 2.0), torch.tensor([1, 0.5])
    batch = Batch(inputs={}, target=target, weight=weight, pixel_weight=masks)
    total, rows = weighted_loss(torch.zeros_like(target), batch)
    assert (total.item(), rows.tolist()) == (4.5, [4, 4])
