"""Another trainer's malformed config is refused, or read as far as it goes."""

import pytest

from impasto.importers.import_config import import_config
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from tests.support.malformed import cases, put

KOHYA = "network_module = 'networks.lora'\n"


def doubling(step):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {step(f'*a{n}')}\n" for n in range(30)
    )


@cases(
    ("name", "text", "words"),
    ("a.yaml", doubling(lambda a: f"[{a}, {a}]"), "too large"),
    ("a.yaml", doubling(lambda a: f"{{<<: [{a}, {a}]}}"), "too large|not a training config"),
    ("a.yaml", "job: !!bool perhaps", "not of the type"),
    ("a.json", '{"network_dim": ' + "[" * 300 + "]" * 300 + "}", "nested too deeply"),
    ("a.toml", f"{KOHYA}network_dim = {'9' * 400}", "hundreds of digits"),
    ("a.toml", f"{KOHYA}network_dim = '{'9' * 400}'", "network_dim in a.toml is"),
    ("a.toml", f"{KOHYA}lr_warmup_steps = 1e308", "ordinary size"),
)
def test_another_trainers_config(tmp_path, name, text, words):
    with pytest.raises(Refused, match=words):
        import_config(put(tmp_path / name, text))


def test_half_an_emoji_in_another_trainers_config(tmp_path):
    path = put(tmp_path / "a.json", r'{"network_dim": 4, "sample_prompts": "a fox \ud83e"}')
    assert import_config(path).overrides["sample"]["prompts"] == ["a fox ?"]


def test_a_folder_whose_name_is_too_long(tmp_path):
    config = put(tmp_path / "a.toml", f"{KOHYA}train_data_dir = '{'9' * 400}'")
    with pytest.raises(Refused, match="ordinary length"):
        import_config(config)


def test_an_impossible_path_is_left_out_of_an_import(tmp_path):
    imported = import_config(put(tmp_path / "a.json", r'{"network_dim": 4, "vae": "a\nb"}'))
    assert build_settings(imported.overrides).model.vae is None
