"""The `slider` table of the settings: the two ends of a slider, and how it is shown."""

import difflib
from typing import Annotated

from pydantic import AfterValidator, Field

from impasto.settings.values import Listed, Number, Table, fixed, setting

USUAL_STRENGTHS = (-1.0, -0.5, 0.0, 0.5, 1.0)
_Prompt = Annotated[str, AfterValidator(str.strip)]


class SliderSettings(Table):
    less: _Prompt = fixed(
        "",
        "Less",
        "The prompt that a negative strength moves towards, such as 'a young person'.",
        aliases="slider negative_prompt unconditional concept",
    )
    more: _Prompt = fixed(
        "",
        "More",
        "The prompt that a positive strength moves towards, such as 'an old person'.",
        aliases="slider positive_prompt concept",
    )
    neutral: _Prompt | None = fixed(
        None,
        "Neutral prompt",
        "The subject at neither end, such as 'a person'. The words that both share, unless set.",
        aliases="slider target_class",
    )
    guidance: Number = fixed(
        3.0,
        "Slider guidance",
        "Strength 1 adds this many times the difference between the two prompts' predictions.",
        aliases="slider guidance_strength",
        gt=0,
        le=20,
    )
    strengths: Listed[Annotated[Number, Field(ge=-10, le=10)]] | None = setting(
        None,
        "Sample strengths",
        "The strengths at which samples and the test bench show a slider. Five from -1 to 1, "
        "unless set.",
        aliases="slider network_multiplier adapter_strength",
    )

    @property
    def has_prompts(self) -> bool:
        return bool(self.less or self.more)

    @property
    def subject(self) -> str:
        """The neutral prompt: as it was set, or else the words that both ends share."""
        if self.neutral is not None:
            return self.neutral
        less, more = self.less.split(), self.more.split()
        matcher = difflib.SequenceMatcher(None, _bare(less), _bare(more), autojunk=False)
        shared = (less[start : start + size] for start, _, size in matcher.get_matching_blocks())
        return " ".join(word for words in shared for word in words).rstrip(",")


def _bare(words: list[str]) -> list[str]:
    return [word.casefold().rstrip(",.") for word in words]
