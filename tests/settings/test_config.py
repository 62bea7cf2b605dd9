import pytest

from impasto.settings.config_file import read_config
from impasto.settings.fields import offered_fields
from impasto.settings.overrides import (
    BadSetting,
    build_settings,
    known_keys,
    merge,
    parse_assignments,
)
from impasto_system.errors import Refused

TEXT = '[train]\nsteps = 5\n[data]\ntrigger = "Füchse"\nfolders = ["pictures"]\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    settings = build_settings(read_config(tmp_path / "a.toml"))
    assert (settings.train.steps, settings.data.trigger) == (5, "Füchse")
    assert settings.data.folders[0].path == tmp_path / "pictures"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[train]\nlearning_rat = 1", "Did you mean train.learning_rate?"),
        ("[trian]\nsteps = 1", "Did you mean train.steps?"),
        ("rank = 4", "Did you mean adapter.rank?"),
        ("[train]\nsteps = true", "whole number"),
        ("[train]\nsteps = 1\nepochs = 1", "keep one"),
        ("[train]\nlearning_rate = nan", "finite"),
        ('[data]\nfolders = ["C:\\Users\\me"]', "single ones"),
        ('[data]\nfolders = ["C:\\new\\training"]', "single quotes"),
        ("[train]\nsteps =\xa01", "Line 2 has a no-break space"),
        ("```toml\n[train]\n```", "Remove line 1"),
        ("format = 2", "Update Impasto"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, text, words):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(Refused) as refusal:
        read_config(tmp_path / "a.toml")
    assert words in str(refusal.value)


def test_a_relative_path_starts_at_the_config(tmp_path):
    (tmp_path / "a.toml").write_text("adapter.start = 'old.safetensors'\nsample.picture = 'a.png'")
    settings = build_settings(read_config(tmp_path / "a.toml"))
    assert settings.adapter.start == tmp_path / "old.safetensors"
    assert settings.sample.picture == tmp_path / "a.png"


@pytest.mark.parametrize("text", ["0,0001", "0.0001", "1e-4", " 1,0e-4"])
def test_a_decimal_comma_means_a_point(text):
    settings = build_settings(parse_assignments([f"train.learning_rate={text}"]))
    assert settings.train.learning_rate == 1e-4


@pytest.mark.parametrize("text", ["1.000", "1,000"])
def test_a_thousands_separator_is_not_guessed_at(text):
    with pytest.raises(BadSetting) as refusal:
        build_settings(parse_assignments([f"train.steps={text}"]))
    assert refusal.value.key == "train.steps"


def test_text_that_looks_like_something_else_stays_text():
    layer = parse_assignments(["data.trigger=1990", "sample.prompts=[trigger], a = b"])
    settings = build_settings(layer)
    assert (settings.data.trigger, settings.sample.prompts) == ("1990", ("[trigger], a = b",))


def test_a_later_length_replaces_an_earlier_one():
    train = build_settings(merge({"train": {"steps": 9}}, {"train": {"epochs": 2}})).train
    assert (train.steps, train.epochs) == (None, 2)


def test_the_settings_command_lists_every_key_and_searches(impasto):
    listed = [line.split()[0] for line in impasto("settings").stdout.splitlines() if line[0] != " "]
    run_state = {"order_shift", "extended_at", "extended_from", "revision", "ranks"}
    assert listed == [key for key in known_keys() if key.split(".")[1] not in run_state]
    assert impasto("settings", "mirror").stdout.startswith("data.flip = no")
    assert "\ncaption_prefix\n" in impasto("settings", "prefix").stdout
    assert "\nwildcards = no" in impasto("settings", "data.folders").stdout
    impasto("settings", "zzz", status=2)


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("block swap", "memory.stream"),
        ("CFG", "sample.guidance"),
        ("VRAM", "device.memory_gib"),
        ("gradient checkpointing", "memory.recompute"),
        ("quantization", "memory.weights"),
        ("gradient accumulation", "train.accumulation"),
        ("network dim", "adapter.rank"),
        ("early stopping", "validation.patience"),
    ],
)
def test_a_setting_is_found_by_its_usual_name(words, key):
    assert offered_fields()[key].matches(words)


def test_a_code_page_is_not_guessed_at(tmp_path):
    (tmp_path / "a.toml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(Refused, match="Save it again as UTF-8"):
        read_config(tmp_path / "a.toml")


def test_what_is_no_path_from_the_config_stays_as_it_is(tmp_path):
    folders = "data.folders = [{path = 'auto', masks = 'masks'}]"
    (tmp_path / "a.toml").write_text(f"model.source = 'a/b'\nadapter.start = 'auto'\n{folders}")
    settings = build_settings(read_config(tmp_path / "a.toml"))
    (folder,) = settings.data.folders
    assert (settings.model.source, settings.adapter.start) == ("a/b", None)
    assert (folder.path, str(folder.masks)) == (tmp_path / "auto", "masks")
