"""A malformed header or model folder is refused."""

import pytest

from impasto.models.folder import ModelFolder
from impasto.models.tensors import read_header
from impasto_system.errors import Refused
from tests.support.malformed import DEEP, cases, put
from tests.support.weight_files import (
    joined,
    parts_of,
)


@cases("change", {"shape": [-1, -1]}, {"shape": "ab"}, {"dtype": 1}, {"data_offsets": [0, 0.5]})
def test_a_header(tmp_path, change):
    header, data = parts_of({"a": [1, 1]})
    with pytest.raises(Refused, match="damaged"):
        read_header(put(tmp_path / "a", joined(header | {"a": header["a"] | change}, data)))


@cases(
    ("text", "words"),
    (DEEP, "damaged"),
    ('{"_class_name": "WanPipeline", "_impasto_variant": "wan/next"}', "Update Impasto"),
)
def test_a_model_folder(tmp_path, text, words):
    with pytest.raises(Refused, match=words):
        ModelFolder.open(put(tmp_path / "model_index.json", text).parent)
