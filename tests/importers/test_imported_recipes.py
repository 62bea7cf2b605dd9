"""An imported config's finer settings. The right values are read from each trainer's source."""

import pytest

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
