"""Tiny models of each family's real classes, saved as their publishers save them."""

import json

from impasto.models.folder import INDEX, RANDOM_WEIGHTS
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec


def save_tiny_model(family, folder):
    import torch

    from impasto.engine.loading.loader import load

    model = write_random_model(family_spec(family), "tiny", folder)
    for name in filter(model.has_weights, model.spec.components.names()):
        load(model, name, torch.device("cpu"), torch.float32).save_pretrained(folder / name)
    index = {key: value for key, value in model.index.items() if key != RANDOM_WEIGHTS}
    (folder / INDEX).write_text(json.dumps(index))
    return folder
