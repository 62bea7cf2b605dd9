import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from impasto.models.tensors import StoredTensor, read_header, read_tensors, write_tensors
from impasto_system.errors import Refused


@pytest.mark.parametrize("scale", [None, 0.0137])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.filterwarnings("error")
def test_every_fp8_value_is_widened_to_the_nearest_bf16(dtype, scale, tmp_path):
    stored = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    stored = stored[np.isfinite(stored.astype(np.float32))]
    file = tmp_path / "weights"
    file.write_bytes(np.float32(scale or 1).tobytes() + stored.tobytes())
    piece = StoredTensor(
        dtype, stored.shape, file, 4, scale and StoredTensor("float32", (), file, 0)
    )
    expected = (stored.astype(np.float32) * np.float32(scale or 1)).astype(ml_dtypes.bfloat16)
    assert piece.values("bfloat16").view(np.int16).tolist() == expected.view(np.int16).tolist()


def test_a_file_is_read_back_in_the_dtypes_that_it_was_written_in(tmp_path):
    tensors = {"a": np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16).T, "b": np.array(0.5)}
    write_tensors(tmp_path / "file", tensors, {})
    for name, value in read_tensors(tmp_path / "file").items():
        assert (value.dtype, value.tolist()) == (tensors[name].dtype, tensors[name].tolist())
    write_tensors(tmp_path / "file", {"a": np.zeros(2, ml_dtypes.float8_e5m2)}, {})
    with pytest.raises(Refused, match="F8_E5M2"):
        read_tensors(tmp_path / "file")


@pytest.mark.parametrize(
    ("second", "data", "is_whole"),
    [([4, 8], 8, True), ([4, 8], 9, False), ([0, 4], 8, False), ([5, 9], 9, False)],
    ids=["sound", "too long", "overlapping", "with a gap"],
)
def test_a_whole_file_is_filled_exactly_by_its_tensors(tmp_path, second, data, is_whole):
    spans = {"a": [0, 4], "b": second}
    header = {name: {"dtype": "F32", "shape": [], "data_offsets": s} for name, s in spans.items()}
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(data))
    assert read_header(tmp_path / "file").is_whole == is_whole


def test_ml_dtypes_is_imported_for_values_and_not_for_a_header(tmp_path):
    write_tensors(tmp_path / "file", {"a": np.ones(1, ml_dtypes.bfloat16)}, {})
    script = """
import pathlib, sys
from impasto.models.tensors import read_header
header = read_header(pathlib.Path(sys.argv[1]))
assert header.is_whole and "ml_dtypes" not in sys.modules
assert header.tensor("a").values().tolist() == [1]
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "file"], check=True)
