"""The `loss` table of the settings: how a prediction's error counts in training."""

from typing import Literal

from impasto.settings.values import Number, Table, setting


class LossSettings(Table):
    function: Literal["mse", "huber", "smooth_l1", "l1"] = setting(
        "mse",
        "Loss function",
        "huber and smooth_l1 count large errors as l1 does, so odd pictures pull less. The "
        "validation loss is always mse.",
        aliases="loss_type l2 mae mae_strength huber_strength",
    )
    huber_c: Number = setting(
        0.1,
        "Huber threshold",
        "Errors well below this count as in mse, and those well above it as in l1.",
        aliases="huber_delta",
        ge=1e-4,
        le=100,
    )
    huber_schedule: Literal["snr", "exponential", "constant"] = setting(
        "snr",
        "Huber schedule",
        "With snr and exponential, the threshold goes from 1 at no noise to loss.huber_c at pure "
        "noise.",
    )
    huber_scale: Number = setting(
        1.0,
        "Huber scale",
        "Multiplies the threshold of the exponential and the constant schedule.",
        ge=0.01,
        le=100,
    )
