"""Configs of any content: other trainers', and our own."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import yaml

from impasto import importers
from impasto.dataset.synthetic import paint_sunsets
from impasto.importers import fit_folders
from impasto.importers.import_config import import_config
from impasto.importers.report import readable
from impasto.settings.config_file import read_config, write_config
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import build_settings, known_keys, parse_assignments
from impasto.settings.presets import write_preset
from impasto_system.errors import Refused
from tests.support.model_files import go_offline
from tests.support.mutations import VALUES, as_toml, json_like, survives, toml_like

pytestmark = pytest.mark.filterwarnings("ignore:Possible nested set")

FOREIGN = Path(__file__).parents[1] / "importers" / "foreign"
# The file that is damaged: the config that leads to it, and the modules that read it.
FILES = {
    "kohya.toml": ("kohya.toml", "kohya*"),
    "kohya-data.toml": ("kohya.toml", "kohya_data"),
    "kohya_ss.json": ("kohya_ss.json", "kohya*"),
    "musubi.toml": ("musubi.toml", "[mk]*"),
    "musubi-data.toml": ("musubi.toml", "musubi_data"),
    "onetrainer.json": ("onetrainer.json", "onetrainer*"),
    "onetrainer-concepts.json": ("onetrainer.json", "onetrainer"),
    "ai-toolkit.yaml": ("ai-toolkit.yaml", "ai_toolkit"),
    "ai-toolkit-slider.yaml": ("ai-toolkit-slider.yaml", "ai_toolkit_slider"),
}
OURS = {
    "format": 1,
    "model": {"source": "sdxl", "vae": "vae.safetensors", "text_encoders": ["clip"]},
    "data": {"folders": [{"path": "pictures", "masks": "masks"}], "extra_resolutions": [512]},
    "adapter": {"start": "old.safetensors", "include": ["attn"]},
    "train": {"steps": 5, "learning_rate": 1e-4},
    "sample": {"prompts": ["a fox"], "picture": "a.png"},
}


@pytest.fixture
def foreign(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    folder = shutil.copytree(FOREIGN, tmp_path / "trainer")
    for name in ("5_fox", "animals"):
        paint_sunsets(folder / "pictures" / name, 2, ((32, 32),))
    list_folder = fit_folders.list_folder

    def list_own_folder(settings):
        """A damaged path may come to name the whole disk."""
        path = settings.path if folder in settings.path.parents else folder / "absent"
        return list_folder(settings.model_copy(update={"path": path}))

    monkeypatch.setattr(fit_folders, "list_folder", list_own_folder)
    return folder


def keys_read_by(modules):
    """Every quoted word in their source, so that a new key is tried without being listed."""
    files = Path(importers.__file__).parent.glob(f"{modules}.py")
    words = (re.findall(r'"(?:\w+\.)*(\w+)"', file.read_text("utf-8")) for file in files)
    return sorted({word for each in words for word in each})


def import_whole(config):
    imported = import_config(config)
    "".join(line for part in readable(imported.entries) for line in part.lines).encode()
    json.dumps([vars(entry) for entry in imported.entries])
    try:
        write_preset(config.with_name("out.toml"), imported.overrides)
        SettingsForm.of(read_config(config.with_name("out.toml")))
    except Refused as error:
        raise AssertionError("We made a config that we refuse.") from error
    return imported


@pytest.mark.parametrize("name", FILES)
def test_any_config_of_another_trainer(foreign, name):
    (config, modules), is_toml = FILES[name], name.endswith(".toml")
    document = (tomllib.loads if is_toml else yaml.safe_load)((foreign / name).read_text("utf-8"))

    def read(content):
        (foreign / name).write_bytes(content)
        import_whole(foreign / config)

    make = (toml_like if is_toml else json_like)(document, keys_read_by(modules))
    survives(make, read, share=0.5)


def assert_can_be_kept(settings, path):
    write_config(path, settings)
    stored = tomllib.loads(path.read_text("utf-8"))
    del stored["format"]
    assert build_settings(stored) == settings


def test_any_config_of_ours(tmp_path):
    def read(content):
        (tmp_path / "a.toml").write_bytes(content)
        assert_can_be_kept(build_settings(read_config(tmp_path / "a.toml")), tmp_path / "b.toml")

    survives(toml_like(OURS, [key.partition(".")[2] for key in known_keys()]), read, share=2)


def test_any_text_for_any_setting(tmp_path):
    def make(rng):
        value = rng.choice(VALUES)
        text = rng.choice((str(value), as_toml(value), as_toml([value])))
        return rng.choice(known_keys()), text

    def read(typed):
        key, text = typed
        form = SettingsForm()
        form.set(key, text)
        if not form.problems():
            assert_can_be_kept(build_settings(form.overrides()), tmp_path / "a.toml")
        assert_can_be_kept(
            build_settings(parse_assignments([f"{key}={text}"])), tmp_path / "a.toml"
        )

    survives(make, read, share=2)
