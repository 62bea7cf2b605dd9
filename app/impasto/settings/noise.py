"""The `noise` table of the settings: which noise levels are trained, and with what noise."""

from typing import Literal

from impasto.settings.values import Number, Table, setting


class NoiseSettings(Table):
    offset: Number = setting(
        0.0,
        "Noise offset",
        "Noise offset, by channel: for learning very dark or bright pictures.",
        aliases="offset_noise_weight",
        ge=0,
        le=1,
    )
    min_snr_gamma: Number | None = setting(
        None,
        "Min-SNR gamma",
        "SD and DDPM: Min-SNR weights low-noise timesteps down. 5 is usual; 0 is off.",
        aliases="loss_weight",
        ge=0,
    )
    distribution: Literal["uniform", "logit_normal", "mode"] | None = setting(
        None,
        "Timestep sampling",
        "Flow models: timestep sampling, or how noise levels are drawn.",
        aliases="timestep_distribution timestep_type weighting_scheme sigmoid",
    )
    shift: Number | None = setting(
        None,
        "Flow shift",
        "Flow shift: above 1 favours noisier timesteps. The model's own unless set.",
        aliases="discrete_flow_shift timestep_shift",
        gt=0,
    )
    low_noise_shift: Number | None = setting(
        None,
        "Low-noise shift",
        "Wan 2.2 A14B: the low-noise expert's shift: 1, unless you set one for both.",
        gt=0,
    )
    mix: Literal["fixed", "adaptive"] | None = setting(
        None,
        "Noise mix",
        "adaptive: train most at the noise levels where the held-out loss has fallen most. Usual "
        "for adapters of picture models, if pictures are held out and you set no other noise.",
        aliases="timesteps",
    )
    logit_mean: Number = setting(
        0.0,
        "Logit mean",
        "Centre of the logit_normal distribution.",
        aliases="noising_bias timesteps",
        ge=-10,
        le=10,
    )
    logit_std: Number = setting(
        1.0,
        "Logit std",
        "Width of the logit_normal distribution.",
        aliases="sigmoid_scale noising_weight timesteps",
        gt=0,
        le=10,
    )
