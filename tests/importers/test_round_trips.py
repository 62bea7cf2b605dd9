"""Any settings come back unchanged. They are drawn from the model, so new keys are covered."""

import json
import types
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from impasto.gui.state.preferences import Preferences, load_preferences, save_preferences
from impasto.settings.config_file import parse_toml, read_config, read_text, write_config
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import BadSetting, as_overrides, build_settings, parse_assignments
from impasto.settings.presets import purposes, write_preset
from impasto.settings.schema import Settings

# Random text is also tried as a regular expression.
pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested )?set")

TRICKY = ("auto", "no", "1,5", "[trigger] a", "'a'", '"', "a = b # c", "C:\\new", "[0-9]+", "ü 🦊")
ANY_TEXT = st.sampled_from((*TRICKY, "\x1b\x7f\r\n", "'''", " a ")) | st.text(max_size=6)
# A field of the window holds a line, and takes an empty one for "as usual".
ONE_LINE = ANY_TEXT.filter(lambda text: text.strip().splitlines() == [text])
# Each example holds about half of all keys.
fewer = settings(max_examples=settings().max_examples // 4)


def values_of(kind, rules, text):
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        own = [r for e in inner[1:] for r in (e.metadata if isinstance(e, FieldInfo) else [e])]
        return values_of(inner[0], [*rules, *own], text)
    if origin in (typing.Union, types.UnionType):
        return st.one_of([values_of(each, rules, text) for each in inner if each is not type(None)])
    if origin is typing.Literal:
        return st.sampled_from(inner)
    if origin is tuple:
        return st.lists(values_of(inner[0], [], text), min_size=1, max_size=3)
    if issubclass(kind, BaseModel):
        return tables_of(kind, text)
    limits = {n: getattr(r, n) for r in rules for n in ("ge", "gt", "le", "lt") if hasattr(r, n)}
    least, most = limits.get("ge", limits.get("gt")), limits.get("le", limits.get("lt"))
    if kind is int:
        return st.integers(least, most)
    if kind is float:
        return st.floats(least, most, allow_nan=False, allow_infinity=False)
    return {bool: st.booleans(), str: text, Path: text}[kind]


def tables_of(model, text):
    fields = model.model_fields
    values = {name: values_of(f.annotation, f.metadata, text) for name, f in fields.items()}
    needed = [name for name, field in fields.items() if field.is_required() or model is Settings]
    return st.fixed_dictionaries({name: values.pop(name) for name in needed}, optional=values)


def without_the_refused(layer):
    kept = {table: {} for table in layer}
    for table, values in layer.items():
        for name, value in values.items():
            try:
                build_settings({table: kept[table] | {name: value}})
                kept[table][name] = value
            except BadSetting:
                continue
    return kept


def layers(text):
    return tables_of(Settings, text).map(without_the_refused)


@fewer
@given(layer=layers(ANY_TEXT))
def test_through_toml(tmp_path, layer):
    chosen, path = build_settings(layer), tmp_path / "a.toml"
    for write in (lambda: write_config(path, chosen), lambda: write_preset(path, layer)):
        write()
        stored = parse_toml(read_text(path), path)
        assert stored.pop("format") == 1
        assert build_settings(stored) == chosen
    # Reading makes paths absolute, and reading that again changes nothing more.
    once = build_settings(read_config(path))
    write_config(path, once)
    assert build_settings(read_config(path)) == once


def as_typed(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {as_typed(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_typed, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


@fewer
@given(layers(ANY_TEXT))
def test_through_the_command_line(layer):
    typed = [f"{t}.{key}={as_typed(v)}" for t, values in layer.items() for key, v in values.items()]
    assert build_settings(parse_assignments(typed)) == build_settings(layer)


@fewer
@given(layers(ONE_LINE))
def test_through_the_window_and_its_next_launch(layer):
    save_preferences(Preferences(draft=SettingsForm.of(layer)))
    preferences, problem = load_preferences()
    assert (problem, preferences.draft.problems()) == (None, {})
    # As in a run, which lays both over the purpose's settings.
    usual = purposes()[build_settings(layer).train.purpose].settings
    ours, theirs = (
        build_settings(usual, preferences.draft.overrides()),
        build_settings(usual, layer),
    )
    assert as_overrides(ours) == as_overrides(theirs)
