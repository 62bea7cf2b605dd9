"""Damages valid samples at random. Input N is the same on every machine and in every profile."""

import copy
import json
import math
import random
import re

from hypothesis import settings

from impasto_system.errors import ImpastoError

# Python would not write these, so they are put into the text afterwards.
_LITERALS = {
    "<deep>": "[" * 3000 + "]" * 3000,
    "<nested>": "[" * 300 + "]" * 300,
    "<digits>": "9" * 5000,
    "<hex>": "0x" + "f" * 5000,
    "<overflow>": "1e999",
    "<date>": "2026-02-03",
    "<no date>": "2026-02-30",
    "<itself>": "&me [*me]",
    "<anchors>": "[&a0 x, "
    + ", ".join(f"&a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]" for n in range(20))
    + "]",
    "<tagged>": "!!bool perhaps",
    "<bytes>": "!!binary /w==",
}
_NUMBERS = (0, -1, 1, 2, 3, 0.5, -0.0, 1e-320, 1e308, -1e308, 2**31, 2**63, 10**30, 10**400)
_TEXTS = ("", " ", "x", "auto", "N/A", "1", "-1", "nan", "1,5", "²", "٣", "\0", "a\nb", "\ud800")
_AWKWARD = ("~nobody/x", "x" * 5000, "9" * 400, "(", "a{99999999999}", "'", "a.b", "file://[")
_SHAPES = (None, True, False, [], {}, [[]], [{}], [None], ["x"], [1, 2], {"x": 1}, {"": {"": 1}})
VALUES = (*_NUMBERS, math.nan, math.inf, *_TEXTS, *_AWKWARD, *_SHAPES, *_LITERALS)
_ENCODINGS = ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "cp932")


def survives(make, read, share=1.0):
    """`make` turns dice into an input. `read` must refuse it clearly, or pass its own checks."""
    accepted = 0
    for seed in range(math.ceil(settings().max_examples * share)):
        content = make(random.Random(seed))
        try:
            accepted += _is_accepted(read, content)
        except Exception as error:
            error.add_note(f"Input {seed}: {content!r:.3000}")
            raise
    assert accepted, "Nothing got past the first check."


def _is_accepted(read, content):
    try:
        read(content)
    except ImpastoError as error:
        refusal = error
    else:
        return True
    assert refusal.cause.strip()
    assert refusal.remedy.strip()
    assert len(str(refusal)) < 3000
    return False


def changed(dice, document, keys=(), values=VALUES):
    """With a few values replaced, removed, doubled or added. `keys` are names that may be added."""
    root = [copy.deepcopy(document)]
    for _ in range(dice.choice((1, 1, 1, 2, 3))):
        places = list(_places(root))
        holder, key = dice.choice(places)
        value, way = copy.deepcopy(dice.choice(values)), dice.random()
        if way < 0.15 and holder is not root:
            del holder[key]
        elif way < 0.2:
            other, its_key = dice.choice(places)
            holder[key] = copy.deepcopy(other[its_key])
        elif way < 0.25 and isinstance(holder, dict):
            holder[dice.choice(_TEXTS + _AWKWARD)] = holder.pop(key)
        elif way < 0.6 and keys and isinstance(holder, dict):
            holder[dice.choice(keys)] = value
        else:
            holder[key] = value
    return root[0]


def _places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def as_json(document):
    """It is YAML as well."""
    return _with_literals(json.dumps(document, indent=1))


def as_toml(document):
    def inline(value):
        if isinstance(value, dict):
            return f"{{{pairs(value, ', ')}}}"
        if isinstance(value, list):
            return f"[{', '.join(map(inline, value))}]"
        return str(value) if isinstance(value, float) else json.dumps(value)

    def pairs(table, between):
        return between.join(f"{json.dumps(key)} = {inline(each)}" for key, each in table.items())

    return _with_literals(pairs(document, "\n") if isinstance(document, dict) else inline(document))


def _with_literals(text):
    return re.sub(r'"(<[a-z ]+>)"', lambda found: _LITERALS.get(found[1], found[0]), text)


def reworded(dice, text):
    """For text of any form: words and numbers replaced, and lines lost, doubled or cut."""
    for _ in range(dice.choice((1, 1, 2, 4))):
        unit = dice.choice((r"\d+", r"[^\s,:=]+", r"[^\s,:=]+", r".*\n", r"(?s:.)"))
        if spans := [found.span() for found in re.finditer(unit, text)]:
            start, end = dice.choice(spans)
            value = str(dice.choice((*VALUES, " " * 200_000, "\n" * 200_000)))
            new = dice.choice((_LITERALS.get(value, value),) * 4 + ("", text[start:end] * 2))
            text = text[:start] + new + ("" if dice.random() < 0.1 else text[end:])
        if len(text) > 5000:
            break
    return text


def saved(dice, text):
    """Mostly as it is; else in another encoding, cut off, or with bytes gone wrong."""
    way = dice.random()
    content = text.encode(dice.choice(_ENCODINGS) if way < 0.08 else "utf-8", "replace")
    return content if way < 0.85 else corrupted(dice, content)


def corrupted(dice, content):
    place = dice.randrange(len(content) + 1)
    noise = dice.choice((b"", b"\0" * 8, b"\xff", dice.randbytes(dice.randint(1, 4))))
    return content[:place] + noise + dice.choice((b"", content[place:], content[place + 1 :]))


def json_like(document, keys=()):
    return lambda dice: saved(dice, as_json(changed(dice, document, keys)))


def toml_like(document, keys=()):
    return lambda dice: saved(dice, as_toml(changed(dice, document, keys)))
