"""The defaults that follow from the choice of method and optimizer, whatever the model."""

from impasto.settings.layers import Layer

_BY_OPTIMIZER = {
    # The decay makes up for its lower rate.
    "lion": {"beta2": 0.99, "weight_decay": 0.05},
    "prodigy": {"beta2": 0.99},
}


def defaults_for(method: str, optimizer: str) -> Layer:
    layer: Layer = {"train": dict(_BY_OPTIMIZER.get(optimizer, {}))}
    if method == "embedding":
        # Zero is no neutral value for a word's vectors, as it is for an adapter.
        layer["train"]["weight_decay"] = 0.0
    # Each checkpoint is as large as the model.
    return layer | ({"save": {"keep": 1}} if method == "full" else {})
