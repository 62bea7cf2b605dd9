"""An imported config's finer settings. The right values are read from each trainer's source."""

import pytest

from impasto.adapters.targets import block_rate
from tests.support.imported import FLUX, SD15, SDXL, Run
from tests.support.pictures import put


def fates(run):
    return {entry.setting: entry.fate for entry in run.imported.entries}


@pytest.fixture
def tagged(tmp_path):
    put(tmp_path / "img/a.png", caption="fox, red, snow")


def tag_options(run):
    [folder] = run.settings.data.folders
    data = run.settings.data.for_folder(folder)
    return data.tag_dropout, data.keep_tags


@pytest.mark.usefixtures("tagged")
def test_tag_dropout(kohya, toolkit, onetrainer):
    text = {"tag_dropout_enable": True, "tag_dropout_mode": "RANDOM", "keep_tags_count": 2}
    for run in (
        kohya({"image_dir": "img", "caption_tag_dropout_rate": 0.5, "keep_tokens": 2}),
        toolkit({"token_dropout_rate": 0.5, "keep_tokens": 2}),
        onetrainer({"text": text | {"tag_dropout_probability": 0.5}}),
    ):
        assert tag_options(run) == (0.5, 2)
        assert "tags" not in run.said


@pytest.mark.usefixtures("tagged")
def test_tag_dropout_that_is_off_or_of_another_kind(toolkit, onetrainer):
    cached = toolkit({"token_dropout_rate": 0.5}, train={"cache_text_embeddings": True})
    text = {"tag_dropout_probability": 0.5}
    assert tag_options(cached) == tag_options(onetrainer({"text": text})) == (0, 0)
    assert "dropped alike" in onetrainer({"text": text | {"tag_dropout_enable": True}}).said


@pytest.mark.usefixtures("tagged")
def test_a_folders_loss_weight(toolkit, onetrainer):
    for run in (toolkit({"loss_multiplier": 0.25}), onetrainer({"loss_weight": 0.25})):
        assert run.settings.data.folders[0].loss_weight == 0.25


def test_prodigys_switches_are_compared_with_ours(kohya):
    arguments = ["use_bias_correction=True", "d0=1e-4"]
    run = kohya(optimizer_type="Prodigy", learning_rate=1, optimizer_args=arguments)
    own = {name.partition(".")[2]: fate for name, fate in fates(run).items()}
    assert (own["use_bias_correction"], own["safeguard_warmup"]) == ("carried", "changed")
    assert own["d0"] == "left_out"


def test_text_encoders_that_would_stop_after_the_run_do_not_differ(onetrainer):
    assert "Text encoders" not in onetrainer(epochs=30).said
    assert "Text encoders" in onetrainer(epochs=31).said


@pytest.mark.parametrize(
    ("name", "like"), [("FLUX.1-dev", "flux1-dev"), ("sd3.5_large", "sd35-large"), ("mix", "sd15")]
)
def test_a_files_name_tells_the_family_of_a_fine_tune(kohya, name, like):
    run = kohya(pretrained_model_name_or_path=f"D:/{name}.safetensors", network_module="")
    assert run.imported.like == like


NOISE = {
    "noise_offset": 0.05,
    "noise_offset_random_strength": True,
    "adaptive_noise_scale": 0.005,
    "multires_noise_iterations": 8,
    "multires_noise_discount": 0.2,
    "ip_noise_gamma": 0.1,
    "ip_noise_gamma_random_strength": True,
    "debiased_estimation_loss": True,
    "min_timestep": 100,
    "max_timestep": 900,
}


def test_sd_scripts_noise(kohya):
    noise = kohya(**NOISE).settings.noise
    assert (noise.offset, noise.random_offset, noise.adaptive_offset) == (0.05, True, 0.005)
    assert (noise.pyramid_levels, noise.pyramid_discount, noise.debiased) == (8, 0.2, True)
    assert (noise.perturbation, noise.random_perturbation, noise.levels) == (0.1, True, (0.1, 0.9))


def test_sd_scripts_reads_only_the_perturbation_for_flux(kohya):
    run = kohya(**NOISE, pretrained_model_name_or_path=FLUX)
    noise = run.settings.noise
    assert (noise.offset, noise.pyramid_levels, noise.levels) == (0, 0, (0, 1))
    assert (noise.perturbation, fates(run)["noise_offset"]) == (0.1, "idle")


@pytest.mark.parametrize(("kind", "expected"), [("Original", (0.05, 0)), ("Multires", (0, 8))])
def test_kohya_ss_passes_on_one_kind_of_noise(kohya_ss, kind, expected):
    noise = kohya_ss(**NOISE, noise_offset_type=kind).settings.noise
    assert (noise.offset, noise.pyramid_levels) == expected


def test_kohya_ss_saves_no_limit_as_false_or_zero(kohya_ss):
    assert kohya_ss(min_timestep=False, max_timestep=0).settings.noise.levels == (0, 1)


def test_loss_functions(kohya, toolkit, onetrainer):
    huber = {"loss_type": "huber", "huber_c": 0.2, "huber_scale": 3}
    for schedule, scale in (("snr", 1), ("exponential", 3)):
        loss = kohya(**huber, huber_schedule=schedule).settings.loss
        assert (loss.function, loss.huber_c, loss.huber_scale) == ("huber", 0.2, scale)
        assert loss.huber_schedule == schedule
    assert toolkit(train={"loss_type": "mae"}).settings.loss.function == "l1"
    assert onetrainer(mse_strength=0, mae_strength=1).settings.loss.function == "l1"
    mixed = onetrainer(mae_strength=0.5)
    assert (mixed.settings.loss.function, fates(mixed)["mae_strength"]) == ("mse", "left_out")


def test_ai_toolkit_counts_timesteps_from_the_noisy_end(toolkit):
    assert toolkit(train={"max_denoising_steps": 1000}).settings.noise.levels == (0, 1)
    assert toolkit(train={"min_denoising_steps": 200}).settings.noise.levels == (0, 0.8)
    # 16 % of a normal distribution lie over one deviation, and sigmoid(1) is 0.731.
    flux = toolkit(arch="flux", model=FLUX, train={"max_denoising_steps": 158})
    assert flux.settings.noise.min_timestep == 731


def test_onetrainers_timesteps(onetrainer):
    chroma = {"model_type": "CHROMA_1", "base_model_name": "lodestones/Chroma1-HD"}
    run = onetrainer(**chroma, timestep_distribution="INVERTED_PARABOLA", noising_weight=7.7)
    assert (run.settings.noise.distribution, fates(run)["noising_weight"]) == (
        "parabola",
        "carried",
    )
    shifted = onetrainer(**chroma, max_noising_strength=0.5, timestep_shift=3)
    assert shifted.settings.noise.levels == (0, 0.75)


BEYOND_ATTENTION = r"(conv\w*|time_emb\w*)|$"
IN_RESNETS = {"", "conv1", "conv2", "conv_shortcut", "conv", "time_emb_proj"}


@pytest.mark.parametrize("model", [SD15, SDXL])
def test_convolutions(kohya, toolkit, model):
    run = kohya(pretrained_model_name_or_path=model, network_args=["conv_dim=8"])
    assert (run.settings.adapter.conv_rank, run.settings.adapter.conv_alpha) == (8, 1)
    assert (run.layers(BEYOND_ATTENTION), run.said) == (IN_RESNETS, "")
    run = toolkit(model=model, network={"linear": 4, "conv": 8})
    assert run.settings.adapter.conv_alpha in (None, 8)
    assert run.layers(BEYOND_ATTENTION) == IN_RESNETS


@pytest.mark.parametrize(
    ("preset", "rank", "layers"),
    [
        ("full", 6, IN_RESNETS | {"conv_in", "conv_out", "time_embedding"}),
        ("full-lin", None, {"", "conv_shortcut", "time_emb_proj", "time_embedding"}),
        ("attn-mlp", None, {""}),
    ],
)
def test_lycoris_presets(kohya, preset, rank, layers):
    run = kohya(network_module="lycoris.kohya", network_dim=6, network_args=[f"preset={preset}"])
    assert (run.settings.adapter.conv_rank, run.layers(BEYOND_ATTENTION)) == (rank, layers)


def test_a_lokr_of_full_rank(kohya_ss):
    sizes = {"network_dim": 100_000, "conv_dim": 100_000, "network_alpha": 1, "conv_alpha": 1}
    adapter = kohya_ss(LoRA_type="LyCORIS/LoKr", **sizes).settings.adapter
    assert {adapter.rank, adapter.alpha, adapter.conv_rank, adapter.conv_alpha} == {1024}


def test_dropout_and_max_norm(kohya, kohya_ss, toolkit, onetrainer):
    options = {"network_dropout": 0.1, "scale_weight_norms": 2.5}
    for run in (
        kohya(**options, network_args=["rank_dropout=0.2", "module_dropout=0.3"]),
        kohya_ss(**options, rank_dropout=0.2, module_dropout=0.3),
    ):
        adapter = run.settings.adapter
        assert (adapter.dropout, adapter.rank_dropout, adapter.module_dropout) == (0.1, 0.2, 0.3)
        assert adapter.max_norm == 2.5
    assert fates(kohya_ss(**options, LoRA_type="LyCORIS/LoHa"))["network_dropout"] == "idle"
    for run in (toolkit(network={"dropout": 0.1}), onetrainer(dropout_probability=0.1)):
        assert run.settings.adapter.dropout == 0.1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["loraplus_lr_ratio=16"], (16, 16)),
        (["loraplus_unet_lr_ratio=16"], (16, 1)),
        (["loraplus_lr_ratio=16", "loraplus_text_encoder_lr_ratio=4"], (16, 4)),
    ],
)
def test_loraplus(kohya, arguments, expected):
    adapter = kohya(network_args=arguments, network_train_unet_only=False).settings.adapter
    text_ratio = adapter.text_loraplus_ratio or adapter.loraplus_ratio
    assert (adapter.loraplus_ratio, text_ratio) == expected


def test_block_weights_become_rates(kohya):
    run = kohya(network_args=["down_lr_weight=1,0.5,0,0.25", "mid_lr_weight=2", "conv_dim=4"])
    rates = {layer: block_rate(layer, run.settings.adapter) for layer in run.layers()}
    assert rates["down_blocks.0.attentions.0.proj_in"] == 0.5
    assert rates["down_blocks.0.resnets.0.conv1"] == 0.5
    assert "down_blocks.0.attentions.1.proj_in" not in rates
    assert rates["down_blocks.0.downsamplers.0.conv"] == 0.25
    assert rates["mid_block.attentions.0.proj_in"] == 2
    assert (rates["up_blocks.1.attentions.0.proj_in"], run.said) == (1, "")


def test_rates_by_pattern_become_factors(kohya):
    rates = ["network_reg_lrs=double_blocks_3_.*attn=5e-5,double_blocks=2e-4"]
    run = kohya(pretrained_model_name_or_path=FLUX, learning_rate=1e-4, network_args=rates)
    layers = ("transformer_blocks.3.attn.to_q", "transformer_blocks.3.ff.net.2")
    assert [block_rate(layer, run.settings.adapter) for layer in layers] == [0.5, 2]
    assert block_rate("single_transformer_blocks.3.attn.to_q", run.settings.adapter) == 1


def test_came(kohya):
    arguments = ["betas=0.8,0.99,0.9999"]
    train = kohya(optimizer_type="pytorch_optimizer.CAME", optimizer_args=arguments).settings.train
    assert (train.optimizer, train.beta1, train.beta2, train.weight_decay) == ("came", 0.8, 0.99, 0)


@pytest.mark.parametrize(("third", "fate"), [(0.9999, "carried"), (0.99, "changed")])
def test_a_third_beta_that_is_not_ours_is_reported(kohya, third, fate):
    arguments = [f"betas=0.9,0.999,{third}"]
    run = kohya(optimizer_type="pytorch_optimizer.CAME", optimizer_args=arguments)
    assert fates(run)["optimizer_args.betas"] == fate


@pytest.mark.parametrize(("period", "fate"), [(500, "carried"), (50, "changed")])
def test_torchs_cosine_is_ours_if_it_lasts_the_run(kohya, period, fate):
    scheduler = {"lr_scheduler_type": "CosineAnnealingLR", "lr_scheduler_args": [f"T_max={period}"]}
    run = kohya(**scheduler, max_train_steps=500)
    assert (run.settings.train.schedule, fates(run)["lr_scheduler_type"]) == ("cosine", fate)


def test_a_least_rate(kohya, onetrainer):
    for run in (
        kohya(lr_scheduler="cosine_with_min_lr", lr_scheduler_min_lr_ratio=0.2),
        onetrainer(learning_rate_scheduler="COSINE", learning_rate_min_factor=0.2),
    ):
        assert (run.settings.train.schedule, run.settings.train.min_rate_ratio) == ("cosine", 0.2)


def test_intervals_in_epochs_need_no_pictures(kohya, onetrainer):
    assert kohya(save_every_n_epochs=3).settings.save.every_epochs == 3
    assert onetrainer(save_every=3, save_every_unit="EPOCH").settings.save.every_epochs == 3


def test_without_buckets_pictures_are_square_and_enlarged(kohya, onetrainer):
    run = kohya(enable_bucket=False, bucket_no_upscale=True)
    assert (run.settings.data.buckets, run.settings.data.upscale, run.said) == (False, True, "")
    assert not onetrainer(aspect_ratio_bucketing=False).settings.data.buckets
    upright = kohya(enable_bucket=False, resolution="512,768")
    assert upright.settings.data.buckets
    assert "one shape" in upright.said


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({}, 3e-6),
        ({"learning_rate_te": 1e-6}, 1e-6),
        ({"stop_text_encoder_training": -1}, 0),
        ({"pretrained_model_name_or_path": SDXL, "learning_rate_te1": 1e-6}, 0),
        ({"pretrained_model_name_or_path": SDXL, "train_text_encoder": True}, 3e-6),
    ],
)
def test_a_fine_tunes_text_encoders(kohya, options, rate):
    run = kohya(network_module="", learning_rate=3e-6, **options)
    assert (run.settings.train.text_learning_rate, run.said) == (rate, "")


@pytest.mark.parametrize("rate", [0, 1e-5])
def test_kohya_ss_trains_sdxls_text_encoders_if_they_have_a_rate(tmp_path, rate):
    fields = {"pretrained_model_name_or_path": SDXL, "learning_rate_te1": rate}
    assert Run(tmp_path / "fields.json", fields).settings.train.text_learning_rate == rate


def test_a_fine_tunes_layer_filter(onetrainer):
    run = onetrainer(training_method="FINE_TUNE", layer_filter="attn1, ff.net")
    assert run.settings.adapter.include == ("attn1", r"ff\.net")
    assert onetrainer(training_method="FINE_TUNE").settings.adapter.include == ()


def test_clip_skip(kohya, onetrainer):
    assert kohya(clip_skip=2).settings.model.clip_skip == 2
    assert onetrainer(text_encoder_layer_skip=1).settings.model.clip_skip == 2
    assert fates(kohya(clip_skip=2, pretrained_model_name_or_path=SDXL))["clip_skip"] == "idle"


@pytest.mark.parametrize(("options", "guidance"), [({}, 3.5), ({"guidance_scale": 1}, 1)])
def test_the_guidance_that_flux_is_trained_with(kohya, options, guidance):
    assert kohya(pretrained_model_name_or_path=FLUX, **options).settings.train.guidance == guidance
