"""The `noise` table of the settings: which noise levels are trained, and with what noise."""

from typing import Literal

from impasto.settings.values import Number, Table, Whole, setting

# noise.min_timestep and noise.max_timestep count to this, whatever a model's scheduler counts to.
TIMESTEPS = 1000
# These change the noise itself, and not how much each level of it is trained.
TEXTURE_SETTINGS = frozenset(
    {"offset", "random_offset", "adaptive_offset", "pyramid_levels", "pyramid_discount"}
    | {"perturbation", "random_perturbation"}
)


class NoiseSettings(Table):
    offset: Number = setting(
        0.0,
        "Noise offset",
        "Noise offset, by channel: for learning very dark or bright pictures.",
        aliases="offset_noise_weight",
        ge=0,
        le=1,
    )
    random_offset: bool = setting(
        False,
        "Random noise offset",
        "Each picture's noise offset is drawn anew, between 0 and noise.offset.",
        aliases="noise_offset_random_strength",
    )
    adaptive_offset: Number = setting(
        0.0,
        "Adaptive noise offset",
        "Raises each channel's offset by this, times how far the picture's mean is from zero.",
        aliases="adaptive_noise_scale",
        ge=-1,
        le=1,
    )
    pyramid_levels: Whole = setting(
        0,
        "Multi-resolution noise",
        "Pyramid noise: the most layers of ever coarser noise that are added. Like an offset, it "
        "teaches large light and dark areas. 6 to 10 is usual; 0 is off.",
        aliases="multires_noise_iterations",
        ge=0,
        le=64,
    )
    pyramid_discount: Number = setting(
        0.3,
        "Multi-resolution discount",
        "The strength of each layer of pyramid noise, as a share of the one before.",
        aliases="multires_noise_discount",
        gt=0,
        le=1,
    )
    perturbation: Number = setting(
        0.0,
        "Input perturbation",
        "Further noise in the model's input, which its target lacks. 0.1 is usual; 0 is off.",
        aliases="ip_noise_gamma perturbation_noise_weight",
        ge=0,
        le=1,
    )
    random_perturbation: bool = setting(
        False,
        "Random input perturbation",
        "Each picture's perturbation is drawn anew, between 0 and noise.perturbation.",
        aliases="ip_noise_gamma_random_strength",
    )
    min_timestep: Whole = setting(
        0,
        "Lowest timestep",
        "Train none below this. 0 is the picture and 1000 pure noise; low ones teach detail.",
        aliases="min_noising_strength min_denoising_steps range",
        ge=0,
        lt=TIMESTEPS,
    )
    max_timestep: Whole = setting(
        TIMESTEPS,
        "Highest timestep",
        "Train only timesteps below this. High ones teach layout and colour.",
        aliases="max_noising_strength max_denoising_steps range",
        ge=1,
        le=TIMESTEPS,
    )
    min_snr_gamma: Number | None = setting(
        None,
        "Min-SNR gamma",
        "SD and DDPM: Min-SNR weights low-noise timesteps down. 5 is usual; 0 is off.",
        aliases="loss_weight",
        ge=0,
    )
    debiased: bool = setting(
        False,
        "Debiased estimation",
        "SD and DDPM: weight each timestep by 1 / sqrt(SNR), or by 1 / (SNR + 1) in v-prediction.",
        aliases="debiased_estimation_loss loss_weight_fn",
    )
    distribution: Literal["uniform", "logit_normal", "mode", "parabola"] | None = setting(
        None,
        "Timestep sampling",
        "Flow models: timestep sampling, or how noise levels are drawn.",
        aliases="timestep_distribution timestep_type weighting_scheme sigmoid inverted",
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
        "for adapters of picture models, if pictures are held out and you set no timesteps.",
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

    @property
    def levels(self) -> tuple[float, float]:
        """The range of noise levels that is trained, where 0 is the picture and 1 pure noise."""
        return self.min_timestep / TIMESTEPS, self.max_timestep / TIMESTEPS

    def trains(self, level: float) -> bool:
        """Tell whether a noise level is in the range. One that goes to the end has pure noise."""
        lowest, highest = self.levels
        return lowest <= level and (level < highest or highest == 1)
