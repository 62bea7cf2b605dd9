import ml_dtypes
import numpy as np
import pytest

from impasto.models.tensors import StoredTensor


@pytest.mark.parametrize("scale", [None, 0.0137])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.filterwarnings("error")
def test_every_fp8_value_is_widened_to_the_nearest_bf16(dtype, scale, tmp_path):
    stored = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    stored = stored[np.isfinite(stored.astype(np.float32))]
    file = tmp_path / "weights"
    file.write_bytes(np.float32(scale or 1).tobytes() + stored.tobytes())
    piece = StoredTensor(
        file, dtype, stored.shape, 4, scale and StoredTensor(file, "float32", (), 0)
    )
    expected = (stored.astype(np.float32) * np.float32(scale or 1)).astype(ml_dtypes.bfloat16)
    assert piece.values("bfloat16").view(np.int16).tolist() == expected.view(np.int16).tolist()
