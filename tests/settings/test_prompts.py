import pytest

from impasto.settings.overrides import BadSetting, build_settings
from impasto.settings.prompts import PromptLine, parse_prompt, run_prompts


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("a fox ", PromptLine("a fox ")),
        ("a well--fed fox -- asleep", PromptLine("a well--fed fox -- asleep")),
        (
            "a fox --n blurry, dark --w 96 --h 160 --d 0 --l 4.5 --s 12",
            PromptLine("a fox", "blurry, dark", 96, 160, 0, 4.5, 12),
        ),
        ("a fox\N{NO-BREAK SPACE}--W 96, --h160", PromptLine("a fox", width=96, height=160)),
        ("--d 7", PromptLine("", seed=7)),
    ],
)
def test_a_prompts_options_are_read(line, wanted):
    assert parse_prompt(line) == wanted


@pytest.mark.parametrize("option", ["--w wide", "--w 8", "--s 0", "--d -1", "--l", "--ar 16:9"])
def test_a_bad_option_is_refused_by_its_name(option):
    with pytest.raises(BadSetting, match=option.split()[0]):
        parse_prompt(f"a fox {option}")


def test_a_run_from_before_options_keeps_its_prompts_as_text():
    earlier = build_settings({"train": {"revision": 1}})
    assert run_prompts(["a fox --ar 16:9"], earlier) == [PromptLine("a fox --ar 16:9")]


@pytest.mark.parametrize(
    "line",
    [
        "a fox --n=blurry --w=512",
        "a fox,--n blurry,--w 512",
        "a fox \N{EM DASH}n blurry \N{EN DASH}w 512",
    ],
)
def test_options_as_people_type_them(line):
    prompt = parse_prompt(line)
    assert (prompt.text, prompt.negative, prompt.width) == ("a fox", "blurry", 512)


def test_a_dash_before_a_word_stays_text():
    line = "a fox \N{EM DASH}sleeping \N{EM DASH} a dream"
    assert parse_prompt(line).text == line
