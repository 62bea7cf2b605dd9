"""How a model's answer becomes a caption."""

import pytest

from impasto.captioning.tidying import as_caption, is_refusal


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" In this image we can see a cat.", "a cat."),
        ("We can see a cat. We can also see a dog. We can see a cat.", "a cat. A dog."),
        (
            "The image shows a cat. In the background I can see a flag.",
            "a cat. In the background, a flag.",
        ),
        ("In this picture, a cat sleeps.", "a cat sleeps."),
        ("This is a photo of a cat.", "a photo of a cat."),
        ("This is an image of a cat.", "a cat."),
        (" A cat.\n\n### Details\n- It is **grey**.\n1. It sits.", "A cat. It is grey. It sits."),
        ('Sure! Here is a caption for it:\n\n"A cat sits."', "A cat sits."),
        ("<think>\nIt may be a dog.\n</think>\nA cat.", "A cat."),
        ("It may be a dog.</think>A cat.<|im_end|>", "A cat."),
        ("cat, sofa, indoors, sofa, indoors, sofa", "cat, sofa, indoors"),
        ("A cat on a mat on a mat on a mat on a mat.", "A cat on a mat."),
        (" A cat. No full stop", "A cat. No full stop"),
        ("", ""),
    ],
)
def test_chatter_and_repetition_are_taken_out(answer, expected):
    assert as_caption(answer, cut_off=False) == expected


@pytest.mark.parametrize(
    "caption",
    [
        '"Open" is on a sign beside one that says "Closed"',
        "A painting of Bora Bora, 1.5 m wide.",
        "A frame hangs on a wall. In the picture on the left, a ship sails.",
        "The picture frame is gold.",
        'A man in a t-shirt that says "I can see you".',
        "一只猫。它在睡觉。",
    ],
)
def test_a_good_caption_stays_as_it_is(caption):
    assert as_caption(caption, cut_off=False) == caption
    assert not is_refusal(caption)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (" A cat. It sits. It sits. It si", "A cat. It sits."),
        (' A sign. It says "Stop."', 'A sign. It says "Stop."'),
        ("cat, red sofa, in the ba", "cat, red sofa"),
        (" A cat on a", ""),
        ("<think>It may be a dog. Or", ""),
    ],
)
def test_an_unfinished_end_is_left_off(answer, expected):
    assert as_caption(answer, cut_off=True) == expected
