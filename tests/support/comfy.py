"""What ComfyUI makes of a layer's weight, given an adapter file's tensors."""

import numpy as np


def patched(weight, tensors, prefix):
    own = {
        key.removeprefix(f"{prefix}."): np.asarray(value, np.float64)
        for key, value in tensors.items()
        if key.startswith(f"{prefix}.")
    }
    alpha, magnitude, rank = own.pop("alpha", None), own.pop("dora_scale", None), None
    if "lokr_w1" in own:
        if "lokr_w2" not in own:
            rank = len(own["lokr_w2_b"])
            own["lokr_w2"] = matrix_product(own.pop("lokr_w2_a"), own.pop("lokr_w2_b"))
        small, large = own.pop("lokr_w1"), own.pop("lokr_w2")
        change = np.kron(small[:, :, None, None] if large.ndim == 4 else small, large)
    elif "hada_w1_a" in own:
        rank = len(own["hada_w1_b"])
        first, second = (
            matrix_product(own.pop(f"hada_w{n}_a"), own.pop(f"hada_w{n}_b")) for n in (1, 2)
        )
        change = first * second
    else:
        names = ("up", "down") if "lora_up.weight" in own else ("B", "A")
        up, down = (own.pop(f"lora_{name}.weight") for name in names)
        rank, change = len(down), up.reshape(len(up), -1) @ down.reshape(len(down), -1)
    assert not own
    scale = 1 if alpha is None or rank is None else alpha / rank
    weight = weight + scale * change.reshape(weight.shape)
    if magnitude is None:
        return weight
    # Its versions disagree about magnitudes that have one entry for each output.
    assert magnitude.shape == (1, weight.shape[1], *[1] * (weight.ndim - 2))
    lengths = np.linalg.norm(weight.swapaxes(0, 1).reshape(weight.shape[1], -1), axis=1)
    return weight * magnitude / lengths.reshape(magnitude.shape)


def matrix_product(left, right):
    assert left.ndim == right.ndim == 2
    return left @ right
