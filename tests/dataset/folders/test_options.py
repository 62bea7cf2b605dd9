import json
from collections import Counter

import pytest

from impasto.dataset.examples.sampler import BatchSampler
from impasto.settings.overrides import BadSetting, build_settings
from impasto_system.errors import Refused
from tests.support.pictures import build, put


def captions(folder, **options):
    return {e.file.stem: e.captions for e in build([{"path": folder} | options]).train}


def test_a_default_caption_yields_to_files_and_metadata_but_not_to_a_folders_name(tmp_path):
    for name, caption in {"own": "its own", "blank": "", "listed": None, "bare": None}.items():
        put(tmp_path / f"2_name/{name}.png", caption=caption)
    (tmp_path / "metadata.jsonl").write_text('{"file_name": "2_name/listed.png", "text": "a row"}')
    texts = {"own": "its own", "blank": "a fox", "listed": "a row", "bare": "a fox"}
    assert captions(tmp_path, default_caption="a fox") == {k: (v,) for k, v in texts.items()}


def test_a_caption_file_that_is_not_read_costs_no_picture_and_is_named(tmp_path):
    put(tmp_path / "red fox.png", caption="{\\rtf1 unreadable}")
    built = build([{"path": tmp_path, "caption_source": "filename"}])
    assert [each.captions for each in built.train] == [("red fox",)]
    assert any("caption files of 1 picture are not read" in each for each in built.notices)


def test_a_folders_own_values_replace_the_common_ones(tmp_path):
    put(tmp_path / "one/a.png", caption="a, b\nc")
    own = {"path": tmp_path / "one", "shuffle_tags": False, "caption_lines": "join", "flip": False}
    built = build([own, tmp_path / "one"], shuffle_tags=True, caption_lines="first", flip=True)
    found = [(each.captions, each.flip) for each in built.train]
    assert found == [(("a, b c",), False), (("a, b", "b, a"), True)]


def test_many_wildcards_give_few_texts_that_use_every_word_and_line_evenly(tmp_path):
    put(tmp_path / "a.png", caption=" ".join(f"{{a{n}|b{n}}}" for n in range(40)) + "\nplain")
    texts = captions(tmp_path, wildcards=True, caption_lines="random")["a"]
    uses = Counter(word for text in texts for word in text.split())
    assert (uses.pop("plain"), len(uses), set(uses.values())) == (32, 80, {16})


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_a_fraction_of_a_folder_goes_through_all_of_it(tmp_path, batch_size):
    put(tmp_path / "own/own.png")
    for number in range(24):
        put(tmp_path / f"many/{number}.png")
    built = build([tmp_path / "own", {"path": tmp_path / "many", "repeats": "0,25"}], pictures=0)
    order = BatchSampler(built.train, batch_size, seed=3)
    draws = [draw for n in range(4 * order.batches_per_epoch) for draw in order.batch(n)]
    assert Counter(d.example.file.stem for d in draws) == Counter(
        [*map(str, range(24))] + ["own"] * 4
    )
    assert len({(draw.epoch, draw.slot) for draw in draws}) == len(draws)


def test_fractions_set_the_mix_of_balanced_regularisation_pictures(tmp_path):
    folders = []
    for name, repeats in (("own", 2.5), ("rare", 0.1), ("usual", 0.4)):
        put(tmp_path / name / f"{name}.png"), put(tmp_path / name / f"{name}.2.png")
        folders.append(
            {"path": tmp_path / name, "repeats": repeats, "regularisation": name != "own"}
        )
    order = BatchSampler(build(folders, pictures=0).train, 1, seed=0)
    seen = Counter(order.batch(n)[0].example.file.parent.name for n in range(20))
    assert seen == {"own": 10, "rare": 2, "usual": 8}


def test_whole_repeats_give_one_fingerprint_however_they_are_written(tmp_path):
    put(tmp_path / "a.png")
    assert len({build([{"path": tmp_path, "repeats": n}]).fingerprint for n in (2, 2.0, "2")}) == 1
    with pytest.raises(BadSetting, match="thousands"):
        build_settings({"data": {"folders": [{"path": tmp_path, "repeats": "1.000"}]}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_of_captions_names_what_it_lacks(tmp_path, encoding):
    put(tmp_path / "a.png"), put(tmp_path / "b.png")
    rows = [{"image_path": name, "caption": "Füchse"} for name in ("A.PNG", "gone.png")]
    text = "".join(f"{json.dumps(row, ensure_ascii=False)}\r\n" for row in rows)
    (tmp_path / "list.jsonl").write_bytes(text.encode(encoding))
    built = build([{"path": tmp_path, "caption_list": "list.jsonl"}])
    assert [(each.file.name, each.captions) for each in built.train] == [("a.png", ("Füchse",))]
    assert "not there: gone.png" in built.notices[-2]
    assert "not trained: b.png" in built.notices[-1]


@pytest.mark.parametrize("text", ["", "[1]", '{"a": "text"}', '{"a": {"caption": 1}}', None])
def test_a_list_that_cannot_be_read_is_refused(tmp_path, text):
    put(tmp_path / "a.png")
    if text is not None:
        (tmp_path / "list.json").write_text(text)
    with pytest.raises(Refused, match=r"list\.json"):
        captions(tmp_path, caption_list="list.json")


@pytest.mark.parametrize(
    "options",
    [
        {"invert_masks": True},
        {"balance": False},
        {"caption_source": "default"},
        {"tag_separator": ";"},
        {"resolution": 128},
    ],
)
def test_an_option_that_cannot_work_is_refused(tmp_path, options):
    put(tmp_path / "a.png")
    with pytest.raises(BadSetting, match=next(iter(options))):
        captions(tmp_path, **options)
