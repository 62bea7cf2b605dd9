"""Absurd output of a GPU tool is passed over."""

from impasto_backends.detectors import amd_smi, hipinfo, kfd, nvidia_smi, values
from tests.support.malformed import DEEP, DIGITS, cases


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
