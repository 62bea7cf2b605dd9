"""Writes captions with any `Describer`: shows it an item's frames, asks, and tidies the answer."""

import functools
from collections.abc import Sequence

from PIL import Image

from impasto.captioning.describing import Answer, Describer, Question
from impasto.captioning.instructions import MOST_TOKENS, form_for
from impasto.captioning.request import CaptionRequest
from impasto.captioning.sidecars import NothingFound
from impasto.captioning.tidying import as_caption, is_refusal
from impasto.dataset.folders.scan import Item
from impasto.dataset.media.pictures import within
from impasto_system.progress import Reporter

# Frames are shown smaller than pictures, so that four fit a context of 4,096 tokens.
_FRAME_SHARE = 0.5
# Vision towers refuse a sliver.
_SHORTEST_SIDE = 32


class Writer:
    def __init__(self, describer: Describer, request: CaptionRequest, reporter: Reporter) -> None:
        self._describer, self.batch_size = describer, describer.batch_size
        self._notice_once = functools.cache(reporter.notice)
        length, self._instruction = request.asking(form_for(request.base_model), describer.is_small)
        self._most_tokens = MOST_TOKENS[length]
        if describer.is_small and request.purpose and not request.instruction:
            reporter.notice(
                f"{describer.title} is too small to leave out what is to be learned. "
                "Take that out of its captions yourself, or choose a larger model."
            )

    def read(self, item: Item) -> Question:
        describer = self._describer
        stills = item.read_stills(describer.most_frames, (describer.side, describer.side))
        side = round(describer.side * _FRAME_SHARE) if stills[1:] else describer.side
        frames = [describer.prepare(_reduced(still, side)) for still in stills]
        return Question(frames, self._instruction, is_clip=item.timing is not None)

    def run(self, questions: Sequence[Question]) -> list[str | NothingFound]:
        if any(question.is_clip and len(question.frames) == 1 for question in questions):
            title = self._describer.title
            self._notice_once(f"{title} sees one frame of a clip, so add the motion yourself.")
        return list(map(self._caption, self._describer.describe(questions, self._most_tokens)))

    def _caption(self, answer: Answer) -> str | NothingFound:
        if answer.problem:
            return NothingFound(answer.problem, "Write its caption, or use another model.")
        caption = as_caption(answer.text, cut_off=answer.is_cut_off)
        if is_refusal(caption):
            cause = f'The model declined to describe it: "{caption[:100]}"'
            return NothingFound(cause, "Write its caption, or use another model.")
        if answer.is_cut_off and not caption:
            cause = "The answer was cut off before its first sentence ended."
            return NothingFound(cause, "Choose detailed captions, or ask for fewer words.")
        if answer.is_cut_off:
            self._notice_once("Some answers were too long, so their unfinished end is left off.")
        return caption if any(map(str.isalpha, caption)) else ""


def _reduced(picture: Image.Image, side: int) -> Image.Image:
    width, height = (max(each, _SHORTEST_SIDE) for each in within(picture.size, side))
    return picture.resize((width, height), Image.Resampling.LANCZOS)
