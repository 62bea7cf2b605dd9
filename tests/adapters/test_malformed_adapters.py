"""A malformed adapter file is refused, and its metadata is not trusted."""

import pytest

from impasto.adapters.convert import convert_adapter
from impasto.adapters.reading import read_adapter
from impasto.runs.outputs.inspect import inspect_file
from impasto_system.errors import Refused
from tests.support.malformed import DEEP, cases, put
from tests.support.weight_files import (
    FUSED,
    FUSED_WITH_MLP,
    LOHA,
    LORA,
    PLAIN,
    joined,
    layer,
    parts_of,
)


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
