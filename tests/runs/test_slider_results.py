"""A slider on the test bench, and as it is published."""

import numpy as np
import pytest
from huggingface_hub import ModelCard

from impasto.adapters.slider_tag import is_slider
from impasto.models.tensors import read_header
from impasto.runs import events
from impasto.runs.checkpoints import write_checkpoint
from impasto.runs.comparison import side_by_side
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.samples import write_sample
from impasto.runs.publishing.details import suggest_details
from impasto.runs.publishing.pictures import offer_pictures
from impasto.runs.publishing.publish import publish
from impasto.runs.state import read_state
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.runs.testbench.variants import blocks_of_entry, find_variants
from tests.support.publishable import grey_of, publishable_run
from tests.support.recorded_runs import describe, lora

STRENGTHS = [-2, 0, 1.5]


@pytest.fixture
def run(tmp_path):
    """Its last step has a sample at each strength, whose grey is 100 plus ten times that."""
    (tmp_path / "model").mkdir()
    run = publishable_run(
        tmp_path,
        model={"source": str(tmp_path / "model")},
        train={"method": "slider"},
        slider={"less": "a *young* fox", "more": "an old fox", "strengths": STRENGTHS},
    )
    write_checkpoint(run, describe("sd15", step=6), lora(6, "a.b"), {})
    with run.events.open("ab") as log:
        for each in STRENGTHS:
            pixels = np.full((1, 64, 64, 3), 100 + 10 * each, "u1")
            file = write_sample(run.samples, f"6-{each}", pixels).picture
            sample = events.Sample(
                step=6, column=str(each), prompt="fox", seed=0, file=file, strength=each
            )
            log.write(events.encode(sample))
    return run


@pytest.mark.parametrize(
    ("typed", "drawn"), [("", STRENGTHS), ("1", [1]), ("-3, -0.5", [-3, -0.5])]
)
def test_the_bench_draws_a_slider_at_its_own_strengths_unless_told(run, typed, drawn):
    form = BenchForm(entries=[Entry(path=run.path)], strengths=typed)
    assert [each.strength for each in find_variants(form)] == drawn


def test_an_entry_after_a_slider_keeps_its_own_blocks(run, tmp_path):
    (tmp_path / "other").mkdir()
    other = publishable_run(tmp_path / "other", model={"source": str(tmp_path / "model")})
    names = {"mid_block.attentions.0.proj_in": "x"}
    write_checkpoint(other, describe("sd15", step=6, export_names=names), lora(6, "a.b"), {})
    form = BenchForm(entries=[Entry(path=run.path), Entry(path=other.path)])
    of_slider, of_other = (blocks_of_entry(form, entry) for entry in form.entries)
    assert of_slider != of_other == find_variants(form)[-1].own_blocks


def test_runs_are_compared_strength_by_strength(run):
    rows = side_by_side([read_state(run)], 6)
    assert list(rows) == ["-2: fox, seed 0", "0: fox, seed 0", "+1.5: fox, seed 0"]


def test_the_card_names_both_ends_and_shows_each_strength(run, tmp_path):
    settings, checkpoint = run.settings(), find_checkpoint(run)
    pictures = offer_pictures(run, settings, read_state(run), checkpoint).samples
    details = suggest_details(run, settings, checkpoint.metadata)
    published = publish(checkpoint, settings, details, pictures[::-1], tmp_path / "out")
    card = ModelCard.load(published.card)
    assert {"lora", "slider", "text-to-image"} <= set(card.data.tags)
    assert r'towards "a \*young\* fox", and above 0 towards "an old fox"' in card.text
    assert (
        "| Strength -2 | Strength 0 | Strength 1.5 |\n| --- | --- | --- |\n"
        "| ![](samples/03.png) | ![](samples/02.png) | ![](samples/01.png) |"
    ) in card.text
    assert list(map(grey_of, published.samples)) == [115, 100, 80]
    assert is_slider(read_header(published.adapters[0]).metadata)
