import pytest

from impasto.dataset.synthetic import paint_sunsets
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec, family_specs
from impasto.planning.resolve import resolve, resolve_recipe
from impasto.settings.config_file import read_config, write_config
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import merge, parse_assignments


@pytest.fixture
def settings_for(tmp_path):
    def build(family, pictures, *assignments):
        model = write_random_model(family_spec(family), "full", tmp_path / family)
        paint_sunsets(tmp_path / str(pictures), pictures, ((64, 64),))
        layer = {
            "model": {"source": str(model.path)},
            "data": {"folders": [tmp_path / str(pictures)]},
        }
        return resolve(merge(layer, parse_assignments(assignments))).settings

    return build


@pytest.mark.parametrize("family", family_specs())
def test_a_stored_config_resolves_to_itself(settings_for, tmp_path, family):
    settings = settings_for(family, 12)
    write_config(tmp_path / "config.toml", settings)
    assert resolve(read_config(tmp_path / "config.toml")).settings == settings
    assert settings.adapter.alpha == settings.adapter.rank


def test_the_step_count_follows_the_data(settings_for):
    steps = [settings_for("sdxl", pictures).train.steps for pictures in (5, 20, 100)]
    assert steps == [800, 1500, 3400]


def test_epochs_count_short_batches_and_accumulation(settings_for):
    length = ["train.epochs=3", "train.batch_size=2", "train.accumulation=2"]
    assert settings_for("sd15", 5, *length).train.steps == 5


def test_the_users_value_beats_the_recipe(settings_for):
    settings = settings_for("flux1", 5, "adapter.rank=4", "data.resolution=512", "save.every=7")
    assert (settings.adapter.alpha, settings.sample.width, settings.sample.every) == (4, 512, 7)
    assert settings.train.learning_rate == 1e-4


def test_an_optimizer_has_its_own_defaults_and_the_form_keeps_any_other_choice():
    layer = {"model": {"source": "sdxl"}, "train": {"optimizer": "lion"}}
    train = resolve_recipe(layer)[1].train
    assert (train.learning_rate, train.beta2) == (2e-5, 0.99)
    form = SettingsForm(purpose=None, values={"model.source": "sdxl", "train.optimizer": "lion"})
    assert form.get("train.beta2") == "0.99"
    form.set("train.beta2", "0.999")
    assert resolve_recipe(form.overrides())[1].train.beta2 == 0.999
