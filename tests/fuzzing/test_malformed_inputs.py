"""Inputs that once gave a traceback, a hang or a wrong value, each with its right outcome."""

import json
import os

import pytest

from impasto.adapters.convert import convert_adapter
from impasto.adapters.reading import read_adapter
from impasto.adapters.targets import layer_names
from impasto.gui.state.preferences import load_preferences, preferences_file
from impasto.importers.import_config import import_config
from impasto.models import library
from impasto.models.folder import ModelFolder
from impasto.models.hub.token import stored_token, token_file
from impasto.models.tensors import read_header
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.outputs.inspect import inspect_file
from impasto.runs.processes import queue
from impasto.settings.config_file import read_config
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto_backends.detectors import amd_smi, hipinfo, kfd, nvidia_smi, values
from impasto_installers import mirrors
from impasto_system.errors import Refused
from impasto_system.home import data_folder
from tests.support.weight_files import (
    ABOUT,
    FUSED,
    FUSED_WITH_MLP,
    LOHA,
    LORA,
    PLAIN,
    joined,
    layer,
    parts_of,
)

DEEP, DIGITS = "[" * 3000 + "]" * 3000, "9" * 5000
KOHYA = "network_module = 'networks.lora'\n"


def cases(names, *rows):
    """Numbered, since some inputs are far too long for a test's name."""
    return pytest.mark.parametrize(names, rows, ids=range(len(rows)))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def doubling(step):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {step(f'*a{n}')}\n" for n in range(30)
    )


@cases("text", "9" * 400, "-1", "1e+30", "0", "x" * 200_000)
def test_an_absurd_amount_of_memory_is_unknown(text):
    ((gpu, _),) = nvidia_smi.parse(f"name, memory.total [MiB]\nCard, {text}\n")
    assert (gpu.name, gpu.memory_mib) == ("Card", None)


def test_other_absurd_output_of_a_gpu_tool():
    assert amd_smi.parse(DEEP) == amd_smi.parse("\n" * 200_000) == []
    assert hipinfo.parse(f"device# {DIGITS}\nName: Card") == []
    assert values.labelled_lines(" " * 200_000 + "\nName: Card") == {"Name": "Card"}
    assert values.words("a\0b") is values.words("x" * 5000) is None
    gpu = kfd.parse(f"vendor_id 4098\nsimd_count 2\ndevice_id {DIGITS}\ngfx_target_version 111600")
    assert (gpu.arch, gpu.device_id) == (None, None)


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
    assert import_config(path).layer["sample"]["prompts"] == ["a fox ?"]


def test_a_folder_whose_name_is_too_long(tmp_path):
    config = put(tmp_path / "a.toml", f"{KOHYA}train_data_dir = '{'9' * 400}'")
    with pytest.raises(Refused, match="ordinary length"):
        import_config(config)


def test_an_impossible_path_is_left_out_of_an_import(tmp_path):
    imported = import_config(put(tmp_path / "a.json", r'{"network_dim": 4, "vae": "a\nb"}'))
    assert build_settings(imported.layer).model.vae is None


@cases(
    ("text", "words"),
    (f"train.steps = {DIGITS}", "not valid TOML"),
    (f"train.steps = 0x{DIGITS}", "hundreds of digits"),
    (f"train.steps = {10**30}", "smaller number"),
    (f"data.folders = {DEEP}", "nested too deeply"),
    ("data.folders = ['~nobody-at-all/x']", "no ~name"),
    (f"model.source = '{'x' * 5000}'", "ordinary length"),
    ("adapter.include = 'a{99999999999}'", "regular expression"),
)
def test_our_config(tmp_path, text, words):
    with pytest.raises(Refused, match=words) as refusal:
        read_config(put(tmp_path / "a.toml", text))
    assert len(str(refusal.value)) < 1000


def test_lists_on_the_command_line():
    layer = parse_assignments(["model.text_encoders=['clip', 't5']"])
    assert build_settings(layer).model.text_encoders == ("clip", "t5")
    with pytest.raises(BadSetting, match="not a valid list"):
        parse_assignments([f"sample.prompts={DEEP}"])


@cases("change", {"shape": [-1, -1]}, {"shape": "ab"}, {"dtype": 1}, {"data_offsets": [0, 0.5]})
def test_a_header(tmp_path, change):
    header, data = parts_of({"a": [1, 1]})
    with pytest.raises(Refused, match="damaged"):
        read_header(put(tmp_path / "a", joined(header | {"a": header["a"] | change}, data)))


@cases(
    ("shapes", "value", "words"),
    (layer(PLAIN, LORA | {"lora_up.weight": [0, 2]}), 1, "empty tensor"),
    (layer(PLAIN, LORA), 3e38, "far too large"),
    (layer(PLAIN, {"lokr_w1": [2, 2], "lokr_w2": []}), 1, "lacks part"),
    (layer(PLAIN, LOHA | {"hada_w2_a": [5, 2]}), 1, "do not fit"),
    (layer(FUSED, LORA | {"lora_up.weight": [2, 2]}), 1, "of one size"),
    (layer(FUSED, LORA | {"lora_up.weight": [13, 2]}), 1, "of one size"),
    (layer(FUSED_WITH_MLP, LORA), 1, "of one size"),
)
def test_an_adapter(tmp_path, shapes, value, words):
    path = put(tmp_path / "a.safetensors", joined(*parts_of(shapes, value=value)))
    with pytest.raises(Refused, match=words):
        convert_adapter(path, tmp_path / "b.safetensors", "flux1", overwrite=False)


def test_an_adapters_metadata_is_only_a_hint(tmp_path):
    metadata = {"ss_tag_frequency": DEEP, "impasto_alpha": "1e-320"}
    path = put(tmp_path / "a.safetensors", joined(*parts_of(layer(PLAIN, LORA), metadata)))
    assert (inspect_file(path)["tags"], read_adapter(path).alpha) == ([], 2)


@cases("change", {"rank": 0}, {"export_names": {}}, {"experts": ["a/b"]}, {"method": "embedding"})
def test_a_checkpoint(tmp_path, change):
    run, metadata = (
        RunFolder(tmp_path),
        {"impasto_format": "1", "impasto": json.dumps(ABOUT | change)},
    )
    content = joined(*parts_of({"a.down": [2, 6], "a.up": [12, 2]}, metadata))
    put(run.checkpoints / "step-000001.weights", content)
    with pytest.raises(Refused, match="do not match its description"):
        export_checkpoint(find_checkpoint(run), build_settings(), tmp_path / "a.safetensors")


@cases(
    ("text", "words"),
    (DEEP, "damaged"),
    ('{"_class_name": "WanPipeline", "_impasto_variant": "wan/next"}', "Update Impasto"),
)
def test_a_model_folder(tmp_path, text, words):
    with pytest.raises(Refused, match=words):
        ModelFolder.open(put(tmp_path / "model_index.json", text).parent)


@cases("count", 10**30, -1, 0.5, ["x", True])
def test_a_count_of_blocks(count):
    with pytest.raises(Refused, match="num_layers is"):
        list(layer_names(["blocks.{<num_layers}.attn"], {"num_layers": count}))


def test_a_bad_entry_costs_no_other_run_its_place(tmp_path):
    run, bad = RunFolder(tmp_path), [7, None, "x" * 5000, {"run": 1}, {"run": str(tmp_path)}]
    run.config.touch()
    run.events.touch()
    for name, good in (("runs", str(tmp_path)), ("queue", {"run": str(tmp_path), "device": "cpu"})):
        put(data_folder() / f"{name}.json", json.dumps({"format": 1, "entries": [*bad, good]}))
    assert history.known_runs() == [run]
    with run.engine_lock():
        assert queue.places() == [queue.Place(run, "cpu", 0)]


def test_other_stored_files():
    put(preferences_file(), DEEP)
    assert "was damaged" in load_preferences()[1]
    put(token_file(), '{"format": 1, "token": "a\\nb"}')
    assert stored_token() is None
    # Each letter was once taken for a folder, and "/" is the whole disk.
    put(data_folder() / "library.json", '{"format": 1, "folders": "/models"}')
    with pytest.raises(Refused, match="damaged"):
        library.library_folders()


@cases(
    ("name", "content"),
    ("pip.conf", "[global]\ntimeout = 5".encode("utf-16")),
    ("pip.conf", b"[global]\ntimeout = 5\n\xd0\n"),
    ("pip.conf", "[global]\ntimeout = 5\0"),
    ("pip.conf", "[global]\nfind-links = file://[ ~nobody-at-all/x"),
    ("pip.conf", f"[global]\nx{' ' * 200_000}y"),
    ("uv.toml", "pip = 'x'\nfind-links = 7"),
    ("uv.toml", "find-links = [0.5]"),
)
def test_unusable_settings_of_pip_and_uv_change_nothing(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(mirrors, "_pip_files", lambda _: [tmp_path / "pip.conf"])
    environ = {"UV_CONFIG_FILE": str(tmp_path / "uv.toml")}
    without = mirrors.read_mirrors(environ)
    put(tmp_path / name, content)
    assert mirrors.read_mirrors(environ) == without


def test_a_relative_file_address_in_pips_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wheels").mkdir()
    found = mirrors.read_mirrors({"PIP_CONFIG_FILE": os.devnull, "PIP_FIND_LINKS": "file:wheels"})
    assert found.variables["UV_FIND_LINKS"] == (tmp_path / "wheels").as_uri()
