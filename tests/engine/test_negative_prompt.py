"""The negative prompt that a whole run's samples have."""

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.heavy


def test_it_draws_as_a_prompts_own_does_and_gives_way_to_that(rig):
    prompts = 'sample.prompts=["a fox", "a fox --n red", "a fox --n blur"]'
    run = rig("sdxl", "train.steps=1", "sample.every=1", "sample.negative=blur", prompts).train()
    drawn = {}
    for each in run.events("sample"):
        with Image.open(run.run.samples / each.file) as picture:
            negative = picture.info["parameters"].splitlines()[1]
            drawn[each.column] = negative, np.asarray(picture)
    (first, blur), (second, red) = drawn.values()
    assert (first, second) == ("Negative prompt: blur", "Negative prompt: red")
    assert not np.array_equal(blur, red)
