"""Turns a model's answer into a caption: one line, with no chatter and nothing said twice."""

import re

# Some servers pass on only the closing tag, and an answer that is cut off has only the opening one.
_REASONING = re.compile(
    r"^.*(</think(ing)?>|\[/THINK\])|(<think(ing)?>|\[THINK\]).*$", re.DOTALL | re.IGNORECASE
)
_MARKUP = re.compile(r"^\s*(#+ .*|[-*] |\d+\. |```.*)|\*\*|<\|\w+\|>|</?answer>", re.MULTILINE)
_PREFACE = re.compile(
    r"^((Sure|Okay|Certainly|Of course)[,.!] )?"
    r"(Here(['\u2019]s| is) [^:.]{0,80}:|Caption:|Description:) ?",
    re.IGNORECASE,
)
_QUOTED = re.compile(r'["\u201c]([^"\u201c\u201d]*)["\u201d]')
_IMAGE = r"(this|the) (image|picture|video|clip)"
_SEEING = r"(we|I|you|one) can (also )?(see|observe)"
# Nobody's prompt has these words. A "photo" or a "painting" stays, since it names the medium.
_OPENING = re.compile(
    rf"^(In {_IMAGE},? ({_SEEING} |there (is|are) )?(?!on |in |of )|{_SEEING} (that )?"
    rf"|{_IMAGE} (depicts|shows|features|captures|displays|showcases|presents) "
    r"|(This is )?an? (image|picture) of |This is (?=an? ))",
    re.IGNORECASE,
)
_SEEING_INSIDE = re.compile(rf",? {_SEEING}\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"\u201d])\s+|(?<=\u3002)")
_WHOLE = re.compile(r"[.!?\u3002][\"\u201d]?$")
_LOOP = re.compile(r"\b(\w.{1,80}?)(?: \1\b){2,}")
_REFUSAL = re.compile(
    r"(I['\u2019]m|I am) (sorry|unable|not able|afraid)|Sorry,|I apologi[sz]e|As an AI"
    r"|(Unfortunately, )?I (cannot|will not|do not see|(can|won)['\u2019]t|don['\u2019]t see)",
    re.IGNORECASE,
)


def without_reasoning(answer: str) -> str:
    return _REASONING.sub("", answer)


def is_refusal(caption: str) -> bool:
    return bool(_REFUSAL.match(caption))


def as_caption(answer: str, *, cut_off: bool) -> str:
    """Tidy an answer. Of one that is `cut_off`, only whole sentences or phrases are kept."""
    text = _PREFACE.sub("", " ".join(_MARKUP.sub("", without_reasoning(answer)).split()))
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[1]
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if sentence]
    if cut_off and sentences and not _WHOLE.search(sentences[-1]):
        unfinished = sentences.pop()
        sentences = sentences or [unfinished.rpartition(",")[0]]
    first, *others = map(_tidied, sentences or [""])
    unique = {first.casefold(): first}
    for sentence in others:
        unique.setdefault(sentence.casefold(), sentence[:1].upper() + sentence[1:])
    return " ".join(unique.values()).replace("\u3002 ", "\u3002")


def _tidied(sentence: str) -> str:
    sentence = _SEEING_INSIDE.sub(",", _OPENING.sub("", sentence))
    words = _LOOP.sub(r"\1", sentence).rstrip(".")
    stop = sentence[len(sentence.rstrip(".")) :]
    return ", ".join(dict.fromkeys(words.split(", "))) + stop
