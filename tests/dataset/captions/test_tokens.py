import pytest
from transformers import AutoTokenizer

from impasto.dataset.captions.tokens import count_tokens
from impasto.models.random_model import write_random_model
from impasto.models.specs import family_spec

CAPTIONS = [
    "",
    "A Photo of OHWX's cat,  it's 1,024 px!!! (masterpiece:1.2), long_hair",
    "café cafe\u0301 İstanbul ＡＢ рыжий кот 猫が好き 👩‍🎨 ½\tend",
    "<|endoftext|> </s> &amp; <b>",
    "1girl, solo, looking_at_viewer, " * 90,
]


@pytest.mark.parametrize(
    ("family", "part", "marks"),
    [("sd15", "tokenizer", False), ("sdxl", "tokenizer", False), ("flux1", "tokenizer_2", True)],
)
def test_counts_equal_those_of_transformers(tmp_path, family, part, marks):
    write_random_model(family_spec(family), "tiny", tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path / part)
    expected = [len(theirs(text, add_special_tokens=marks).input_ids) for text in CAPTIONS]
    assert [count_tokens(text, family).tokens for text in CAPTIONS] == expected


@pytest.mark.parametrize(
    ("family", "words", "chunks", "cut"),
    [
        *(("sdxl", 75, 1, 0), ("sdxl", 76, 2, 0), ("sdxl", 600, 8, 0), ("sdxl", 601, 8, 1)),
        *(("flux1", 511, 1, 0), ("flux1", 512, 1, 1)),
    ],
)
def test_limits(family, words, chunks, cut):
    count = count_tokens("cat " * words, family)
    assert (count.chunks, count.cut) == (chunks, cut)


def test_a_model_without_captions_has_no_count():
    assert count_tokens("a cat", "ddpm") is None
