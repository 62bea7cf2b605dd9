import pytest

from impasto.models.folder import choose_weights

BOTH = ["model.safetensors", "model.fp16.safetensors", "pytorch_model.bin", "config.json"]
SHARDS = [f"diffusion_pytorch_model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.mark.parametrize(
    ("names", "smallest", "chosen"),
    [
        (BOTH, False, ["model.safetensors"]),
        (BOTH, True, ["model.fp16.safetensors"]),
        (BOTH[1:], False, ["model.fp16.safetensors"]),
        (BOTH[2:], True, ["pytorch_model.bin"]),
        (SHARDS, False, SHARDS),
    ],
)
def test_one_whole_set_is_chosen(names, smallest, chosen):
    assert list(choose_weights(names, smallest=smallest).files) == chosen


def test_a_set_with_a_shard_missing_is_none():
    assert choose_weights(SHARDS[:1]) is None
