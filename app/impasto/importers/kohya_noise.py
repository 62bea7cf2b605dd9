"""Imports how sd-scripts and musubi-tuner draw timesteps and noise, and weight the loss."""

from impasto.importers import shared
from impasto.importers.section import Section
from impasto.importers.timesteps import put_range

RANGE_KEYS = ("min_timestep", "max_timestep")
# The samplings whose shift grows with the picture, each with the models whose own shift it is.
_DYNAMIC_SHIFTS = {
    "flux_shift": "flux1",
    "flux2_shift": "flux2",
    "qwen_shift": "qwen-image",
    "krea2_shift": "krea2",
    "ideogram4_shift": "ideogram4",
}
_IDEOGRAM_STD = 1.5
# Known options, reported as having no effect unless the code below uses them.
_UNDERSTOOD = """
    timestep_sampling discrete_flow_shift training_shift sigmoid_scale weighting_scheme logit_mean
    logit_std mode_scale
"""
_UNDERSTOOD_IN_SD_SCRIPTS = """
    noise_offset noise_offset_type noise_offset_random_strength adaptive_noise_scale min_snr_gamma
    multires_noise_iterations multires_noise_discount ip_noise_gamma ip_noise_gamma_random_strength
    debiased_estimation_loss min_timestep max_timestep loss_type huber_c huber_schedule huber_scale
"""


def put_noise(args: Section) -> None:
    """Convert sd-scripts' options. Each of its scripts takes them all, and reads only some."""
    conversion = args.conversion
    args.idle(*_UNDERSTOOD.split(), *_UNDERSTOOD_IN_SD_SCRIPTS.split())
    args.carry("zero_terminal_snr", "model.zero_terminal_snr", False)
    if args.flag("v_parameterization"):
        args.put("model.prediction", "v", "v_parameterization")
    _put_loss(args)
    is_sd3 = conversion.like.startswith("sd3")
    if not is_sd3 and args.number("ip_noise_gamma"):
        args.copy("ip_noise_gamma", "noise.perturbation", 0.0)
        args.carry("ip_noise_gamma_random_strength", "noise.random_perturbation", False)
    if conversion.is_unet:
        args.idle("model_prediction_type")
        _put_diffusion(args)
    elif conversion.like == "anima":
        put_flow(args, "sigmoid", usual_shift=1.0)
    else:
        put_flow(args, "sigma", usual_shift=3.0)
    if conversion.is_unet or is_sd3:
        put_range(args, levels_of(args), *RANGE_KEYS, is_cut=conversion.is_unet)


def levels_of(args: Section) -> tuple[float, float]:
    """Return the range of timesteps, from 0 to 1. For no limit, kohya_ss saves 0 or false."""
    low, high = (args.parse(key, args.get(key) or 0, float) / 1000 for key in RANGE_KEYS)
    return low, high or 1.0


def _put_diffusion(args: Section) -> None:
    def is_on(key: str, kind: str) -> bool:
        # kohya_ss saves the fields of both kinds of noise, but passes on only the chosen one's.
        is_field = args.conversion.tool == "kohya_ss" and not args.name(key).startswith("--")
        is_chosen = args.text("noise_offset_type", "Original") == kind
        return bool(args.number(key)) and (is_chosen or not is_field)

    args.carry("min_snr_gamma", "noise.min_snr_gamma", 0.0)
    args.carry("debiased_estimation_loss", "noise.debiased", False)
    if is_on("noise_offset", "Original"):
        args.copy("noise_offset", "noise.offset", 0.0)
        args.carry("noise_offset_random_strength", "noise.random_offset", False)
        args.carry("adaptive_noise_scale", "noise.adaptive_offset", 0.0)
    if is_on("multires_noise_iterations", "Multires") and args.number("multires_noise_discount", 1):
        args.copy("multires_noise_iterations", "noise.pyramid_levels", 0)
        args.copy("multires_noise_discount", "noise.pyramid_discount", 0.3)


def _put_loss(args: Section) -> None:
    if (function := args.text("loss_type", "l2")) == "l2":
        return
    args.put("loss.function", function, "loss_type")
    if function != "l1":
        args.copy("huber_c", "loss.huber_c", 0.1)
        args.copy("huber_schedule", "loss.huber_schedule", "snr")
        if args.text("huber_schedule", "snr") != "snr":
            args.copy("huber_scale", "loss.huber_scale", 1.0)


def put_flow(args: Section, usual_sampling: str, usual_shift: float) -> None:
    """Choose how the timesteps of a flow model are drawn."""
    like, key = args.conversion.like, "timestep_sampling"
    args.idle(*_UNDERSTOOD.split())
    if args.text("weighting_scheme") in ("sigma_sqrt", "cosmap"):
        args.mark("left_out", "Impasto weights all noise levels alike.", "weighting_scheme")
    if like.startswith("sd3"):
        _put_scheme(args, mean_sign=1)
        args.copy("training_shift", "noise.shift", 1.0)
        return
    sampling = args.text(key, usual_sampling)
    if sampling == "sigma":
        # Here timesteps are counted from the noisy end, so the logit mean flips sign.
        _put_scheme(args, key, mean_sign=-1)
    elif sampling == "uniform":
        args.put("noise.distribution", "uniform", key)
    elif sampling == "logsnr":
        # The level is sigmoid(-logSNR / 2), for a normally distributed logSNR.
        args.put("noise.distribution", "logit_normal", key)
        args.put("noise.logit_mean", -args.number("logit_mean") / 2 or 0.0, "logit_mean")
        args.put("noise.logit_std", args.number("logit_std", 1) / 2, "logit_std")
    elif sampling in ("sigmoid", "shift", *_DYNAMIC_SHIFTS):
        is_own = like.startswith(_DYNAMIC_SHIFTS.get(sampling, ""))
        note = "" if is_own else "The shift is Impasto's own for this model."
        args.put("noise.distribution", "logit_normal", key, note=note)
        if sampling == "ideogram4_shift":
            args.put("noise.logit_std", _IDEOGRAM_STD, key)
        else:
            args.copy("sigmoid_scale", "noise.logit_std", 1.0)
    else:
        args.mark("left_out", shared.NO_DISTRIBUTION, key)
        return
    if sampling in ("sigma", "shift"):
        args.copy("discrete_flow_shift", "noise.shift", usual_shift)
    elif sampling not in _DYNAMIC_SHIFTS:
        args.put("noise.shift", 1.0, key)


def _put_scheme(args: Section, *keys: str, mean_sign: int) -> None:
    scheme = args.text("weighting_scheme", "uniform")
    distribution = scheme if scheme in ("logit_normal", "mode") else "uniform"
    args.put("noise.distribution", distribution, "weighting_scheme", *keys)
    if scheme == "logit_normal":
        args.put("noise.logit_mean", mean_sign * args.number("logit_mean") or 0.0, "logit_mean")
        args.copy("logit_std", "noise.logit_std", 1.0)
    if scheme == "mode" and args.number("mode_scale", 1.29) != 1.29:
        args.mark("left_out", "Impasto's is 1.29.", "mode_scale")
