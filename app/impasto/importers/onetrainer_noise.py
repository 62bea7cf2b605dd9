"""Imports how OneTrainer draws timesteps and noise, and measures the loss."""

from impasto.importers import shared
from impasto.importers.section import Section
from impasto.importers.timesteps import put_range, shifted

_DISTRIBUTIONS = {
    "UNIFORM": "uniform",
    "LOGIT_NORMAL": "logit_normal",
    "INVERTED_PARABOLA": "parabola",
}
# The weight and the bias of the one parabola that Impasto has.
_PARABOLA = {"noising_weight": 7.7, "noising_bias": 0}
# OneTrainer's loss is a weighted sum of these. Each has its usual weight.
_STRENGTHS = {"mse_strength": 1, "mae_strength": 0, "huber_strength": 0, "log_cosh_strength": 0}


def put_noise(config: Section) -> None:
    config.carry("offset_noise_weight", "noise.offset", 0.0)
    zero_snr = "rescale_noise_scheduler_to_zero_terminal_snr"
    config.carry(zero_snr, "model.zero_terminal_snr", False)
    if config.flag("force_v_prediction") or config.flag(zero_snr):
        config.put("model.prediction", "v", "force_v_prediction", zero_snr)
    elif config.flag("force_epsilon_prediction"):
        config.put("model.prediction", "epsilon", "force_epsilon_prediction")
    _put_loss(config)
    if not config.conversion.is_unet:
        _put_flow(config)
    keys = "min_noising_strength", "max_noising_strength"
    ends = config.number(keys[0]), config.number(keys[1], 1)
    low, high = (shifted(config.conversion, end) for end in ends)
    put_range(config, (low, high), *keys, is_cut=False)


def _put_loss(config: Section) -> None:
    if config.text("loss_weight_fn") == "MIN_SNR_GAMMA":
        gamma = config.number("loss_weight_strength", 5)
        config.put("noise.min_snr_gamma", gamma, "loss_weight_fn", "loss_weight_strength")
    elif config.text("loss_weight_fn") == "DEBIASED_ESTIMATION":
        config.put("noise.debiased", True, "loss_weight_fn")
    used = [key for key, usual in _STRENGTHS.items() if config.number(key, usual)]
    if used == ["mae_strength"]:
        config.put("loss.function", "l1", *used)
    elif used == ["huber_strength"]:
        config.put("loss.function", "huber", *used, note="Impasto's Huber loss is the smooth one.")
        config.put("loss.huber_schedule", "constant", *used)
        config.copy("huber_delta", "loss.huber_c", 1.0)


def _put_flow(config: Section) -> None:
    distribution = _DISTRIBUTIONS.get(config.text(key := "timestep_distribution", "UNIFORM"))
    if distribution:
        config.put("noise.distribution", distribution, key)
    else:
        config.mark("left_out", shared.NO_DISTRIBUTION, key)
    if distribution == "logit_normal":
        config.carry("noising_bias", "noise.logit_mean", 0.0)
        config.put("noise.logit_std", config.number("noising_weight") + 1, "noising_weight")
    elif distribution == "parabola":
        for key, ours in _PARABOLA.items():
            if config.number(key) != ours:
                config.mark("left_out", f"Impasto's parabola has {ours}.", key)
            elif config.has(key):
                config.mark("carried", "", key)
    if config.flag("dynamic_timestep_shifting"):
        config.idle("timestep_shift")
        config.mark("changed", shared.SHIFT_NOTE, "dynamic_timestep_shifting")
    else:
        config.copy("timestep_shift", "noise.shift", 1.0)
