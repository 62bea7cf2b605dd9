"""Safetensors files and model folders that are damaged, or are not what they seem."""

import json
import math
import shutil

import pytest

from impasto.adapters.convert import convert_adapter
from impasto.adapters.reading import read_adapter
from impasto.models.inventory import take_inventory
from impasto.models.single_file.reading import recognise
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header
from impasto.planning.adapter_start import start_settings
from impasto.planning.resolve import resolve_recipe
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.export import export_checkpoint
from impasto.runs.outputs.inspect import inspect_file
from impasto.settings.overrides import build_settings
from impasto.settings.schema import ModelSettings
from impasto_resources import FAMILIES
from impasto_system.errors import Refused
from tests.support.model_files import go_offline, write_hollow
from tests.support.mutations import as_json, changed, corrupted, json_like, survives
from tests.support.weight_files import (
    ABOUT,
    FUSED,
    FUSED_WITH_MLP,
    LOHA,
    LOKR,
    LORA,
    PLAIN,
    joined,
    layer,
    parts_of,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ADAPTERS = {
    "lora": layer(FUSED, LORA) | layer(FUSED_WITH_MLP, LORA | {"lora_up.weight": [30, 2]}),
    "dora": layer(PLAIN, LORA | {"dora_scale": [1, 6]}),
    "loha": layer(FUSED, LOHA | {"alpha": []}),
    "lokr": layer(PLAIN, LOKR | {"alpha": []}),
    "whole lokr": layer(PLAIN, {"lokr_w1": [2, 2], "lokr_w2": [6, 3]}),
}
METADATA = {
    "impasto_alpha": "2",
    "ss_network_dim": "2",
    "ss_tag_frequency": {"1_fox": {"fox": 3}},
    "modelspec.architecture": "flux-1-dev/lora",
    "modelspec.trigger_phrase": "fox, f0x",
}
MODELS = {
    "wan": {
        "head.modulation": [1, 2, 1536],
        "patch_embedding.weight": [1536, 16],
        "blocks.0.ffn.0.weight": [1, 1],
        "blocks.0.ffn.0.scale_weight": [],
    },
    "embedding": {"clip_l": [2, 8], "clip_g": [2, 8]},
}
ODD_SHAPES = ([], [0], [1], [2], [2, 0], [0, 2], [1, 1], [2, 2], [5, 2], [2, 6, 1, 1], [0, 2**40])


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


def file_like(shapes, metadata, weights=(1, 1, 1, 1, 0, -1, 1e-40, 3e38, math.nan)):
    """Sound files with odd tensors or metadata, and files whose header is itself unsound."""

    def make(dice):
        own, about, way = dict(shapes), metadata, dice.random()
        if way < 0.35:
            for name in dice.choices(list(shapes), k=2):
                own[name] = dice.choice(ODD_SHAPES)
        elif way < 0.45:
            name = dice.choice(list(own))
            word = dice.choice(("", "x", "alpha", "lokr_w2", "9" * 5000))
            own[name.replace(dice.choice(("0", name.partition(".")[2])), word, 1)] = own.pop(name)
        elif way < 0.7:
            about = changed(dice, metadata)
        about = about if isinstance(about, dict) else {}
        texts = {
            key: each if isinstance(each, str) else as_json(each) for key, each in about.items()
        }
        header, data = parts_of(own, texts, dice.choice(weights))
        content = joined(changed(dice, header) if 0.7 <= way < 0.92 else header, data)
        return corrupted(dice, content) if way >= 0.92 else content

    return make


def inspected(path):
    json.dumps(inspect_file(path), allow_nan=False)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_any_adapter(tmp_path, kind):
    path, out = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"

    def read(content):
        path.write_bytes(content)
        inspected(path)
        given = build_settings({"adapter": {"start": str(path)}})
        build_settings(start_settings(given, family_spec("flux1")))
        convert_adapter(path, out, "flux1", overwrite=True)
        assert_usable(out)

    survives(file_like(ADAPTERS[kind], METADATA), read)


def assert_usable(adapter):
    try:
        assert read_adapter(adapter).obstacle is None
    except Refused as error:
        raise AssertionError("We wrote a file that we refuse.") from error


@pytest.mark.parametrize("kind", MODELS)
def test_any_model_file(tmp_path, kind):
    def read(content):
        # What a file holds is remembered by its name, size and time.
        path = tmp_path / f"{hash(content)}.safetensors"
        path.write_bytes(content)
        try:
            inspected(path)
            if kind != "embedding":
                assert recognise(path, ModelSettings()).spec.name == kind
            for piece in read_header(path).weights().values():
                assert piece.bits().shape == piece.shape
        finally:
            path.unlink()

    survives(file_like(MODELS[kind], METADATA), read)


def test_any_checkpoint(tmp_path):
    run = RunFolder(tmp_path)
    run.checkpoints.mkdir()

    def read(content):
        (run.checkpoints / "step-000001.weights").write_bytes(content)
        out = tmp_path / "out.safetensors"
        export_checkpoint(find_checkpoint(run), build_settings(), out, overwrite=True)
        assert read_header(out).tensors

    shapes = {"a.down": [2, 6], "a.up": [12, 2]}
    survives(file_like(shapes, {"impasto_format": "1", "impasto": ABOUT}, [1]), read, share=2)


@pytest.mark.parametrize("family", ["ddpm", "sd15", "wan"])
def test_any_json_in_a_model_folder(tmp_path, family):
    folder = shutil.copytree(FAMILIES / family / "configs", tmp_path / "library" / family)
    for name in family_spec(family).components.names():
        write_hollow(folder / name / "model.safetensors", {})
        (folder / name / "tokenizer.json").touch()
    names = ("model_index.json", "*/config.json", "*/scheduler_config.json")
    files = {file: file.read_bytes() for name in names for file in sorted(folder.glob(name))}

    def make(dice):
        file = dice.choice(list(files))
        keys = ("sample_size", "prediction_type", "_class_name", "_impasto_variant")
        return file, json_like(json.loads(files[file]), keys)(dice)

    def read(change):
        file, content = change
        file.write_bytes(content)
        try:
            take_inventory([folder.parent])
            assert resolve_recipe({"model": {"source": str(folder)}})[0].name == family
        finally:
            file.write_bytes(files[file])

    survives(make, read)
