import pytest

from impasto.dataset.media.timing import choose_lengths
from impasto.models.specs import family_spec
from impasto.settings.clip_lengths import ClipLengths

IN_CHUNKS = ClipLengths(step=17, first=5, step_latents=5, first_latents=2)


@pytest.mark.parametrize(
    ("lengths", "latents"),
    [(ClipLengths(4), {1: 1, 5: 2, 33: 9}), (IN_CHUNKS, {1: 1, 5: 2, 22: 7, 124: 37})],
)
def test_frames_and_latent_frames_correspond(lengths, latents):
    assert {frames: lengths.latents(frames) for frames in latents} == latents
    assert [lengths.frames(count) for count in latents.values()] == list(latents)


def test_clips_are_cut_to_lengths_that_their_models_vae_takes():
    assert choose_lengths([5, 21, 38, 90], 39, IN_CHUNKS) == {5: 5, 21: 5, 38: 22, 90: 39}
    ltx = family_spec("ltx2").clip_lengths
    assert choose_lengths([7, 13, 45, 90], 49, ltx) == {7: 1, 13: 9, 45: 41, 90: 49}
