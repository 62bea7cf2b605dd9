"""Weights are read without mapping their file, and a text encoder can stay on disk."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from impasto.engine.encoding import encoders
from impasto.engine.link import Interrupted
from impasto.engine.loading import layerwise
from impasto.models.tensors import StoredTensor
from impasto_system.home import cache_folder
from tests.support.rig import assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("short_validation")]

CAPTIONS = ["", "a fox", "a fox in the snow, at night", "a hare", "two hares"]


@pytest.fixture
def reads(monkeypatch):
    counts, bits = Counter(), StoredTensor.bits
    monkeypatch.setattr(
        StoredTensor,
        "bits",
        lambda piece: counts.update([(piece.path, piece.offset)]) or bits(piece),
    )
    return counts


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("settings", "plan"),
    [("train.method=lora", {}), ("train.method=lora", {"stream": 1}), ("train.method=full", {})],
)
def test_no_file_of_weights_is_ever_mapped(rig, settings, plan):
    mapped = set()

    def look(frame, event, function):
        if event == "c_return" and function.__name__ in ("get_tensor", "offset_keys", "fromfile"):
            lines = Path("/proc/self/maps").read_text().splitlines()
            mapped.update(line for line in lines if line.endswith(endings))

    endings = ".safetensors", ".weights", ".optimizer"
    first = rig("sd15", settings, "train.steps=1", "sample.every=1", **plan)
    before = set(Path("/proc/self/maps").read_text().splitlines())
    sys.setprofile(look)
    try:
        first.train()
        rig("sd15", settings, "train.steps=2", **plan).train()
    finally:
        sys.setprofile(None)
    assert mapped <= before


def test_a_text_encoder_on_disk_is_read_once_for_all_captions(rig, family, reads):
    on_disk = rig(family, stream_text=True).texts(*CAPTIONS)
    entries = [on_disk.get(caption) for caption in CAPTIONS]
    assert set(reads.values()) <= {1}
    for entry in cache_folder().glob("encoded/text/*/*"):
        entry.unlink()
    resident = rig(family).texts(*CAPTIONS)
    assert_same(entries, [resident.get(caption) for caption in CAPTIONS])


def test_only_one_block_has_weights_at_a_time(rig, monkeypatch):
    blocks, wait = set(), layerwise._DiskBlock.wait_for_weights

    def checked(block, *arguments):
        blocks.add(block)
        wait(block, *arguments)
        assert {each for each in blocks if each.weights[0][0].numel()} == {block}

    monkeypatch.setattr(layerwise._DiskBlock, "wait_for_weights", checked)
    rig("flux1", stream_text=True).texts(*CAPTIONS)
    assert len(blocks) > 1


def test_a_pass_that_fills_the_card_is_split(rig, monkeypatch):
    passes = []

    def within_two(calls, between_blocks):
        if len(calls) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        passes.append(len(calls))
        return layerwise.run_layerwise(calls, between_blocks)

    monkeypatch.setattr(encoders, "run_layerwise", within_two)
    texts = rig("chroma", stream_text=True).texts(*CAPTIONS)
    assert passes == [2, 2, 1]
    assert len({texts.get(caption)["text"].sum().item() for caption in CAPTIONS}) == 5


def test_a_pause_comes_between_blocks_and_unwinds_every_caption():
    unwound, block = [], layerwise._DiskBlock(None)

    def call():
        try:
            block.wait_for_weights()
        finally:
            unwound.append(True)

    def pause():
        raise Interrupted("paused")

    with pytest.raises(Interrupted):
        layerwise.run_layerwise([call, call], pause)
    assert len(unwound) == 2
