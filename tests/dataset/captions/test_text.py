import codecs
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from impasto.dataset.captions.text import (
    MAX_CAPTION_BYTES,
    Caption,
    UnusableCaption,
    read_caption,
    with_trigger,
)
from impasto.dataset.captions.variants import caption_variants
from impasto.settings.data import DataFolder, DataSettings
from tests.support.pictures import encoded, put, quarters

TYPED = {
    "cp1252": [
        "a woman sitting in a café, smiling",
        "ohwx man, Straßenbahn in Köln",
        "une jeune fille près de la fenêtre, lumière d'été",
        "niña con un paraguas rojo, montaña",
        "uma mulher na praia, coração, verão",
        "a dog’s “favourite” toy – 5 €",
        "pokémon, pikachu, outdoors",
        "en röd stuga vid sjön",
        "rødgrød på bordet",
        "a 45° view, 2×2 grid",
        "crème brûlée on a plate",
        "it’s a cat",
        "Größe",
        "a portrait—soft light…",
        "São Paulo at night",
        "Ísland, þoka yfir fjöllum og hraunið",
        "© 2020 studio, 10 m²",
        "un homme à vélo",
        "Mädchen mit Hut",
    ],
    "cp1250": [
        "żółta łódź na jeziorze, zachód słońca",
        "příliš žluťoučký kůň na louce",
        "idős nő a hűvös erdőben",
        "djevojčica u vrtu, cvijeće",
        "o fată în grădină",
        "kobieta w czerwonej sukience, uśmiech",
    ],
    "cp1251": [
        "рыжий кот спит на окне",
        "1girl, solo, красное платье, outdoors",
        "дівчина в українській вишиванці",
        "кот",
        "девушка",
        "Портрет мужчины",
    ],
    "cp1253": ["μια γάτα στο παράθυρο", "Ηλιοβασίλεμα στη θάλασσα"],
    "cp1254": ["kırmızı elbiseli bir kadın, güneşli gün"],
    "cp1255": ["חתול ג'ינג'י ישן על החלון", "אישה בשמלה אדומה"],
    "cp1256": ["قطة تجلس على النافذة", "امرأة في حديقة"],
    "cp1257": ["mergaitė su raudona skrybėle prie ežero", "meitene ar sarkanu lietussargu pilsētā"],
    "cp874": ["แมวสีส้มนอนอยู่บนหน้าต่าง", "ผู้หญิง"],
    "cp932": ["赤い着物の女性、桜の下", "1girl, 制服, 笑顔", "ソファの上の猫①", "女の子"],
    "gbk": ["一只橘猫躺在窗台上", "1girl, 红色连衣裙, 微笑", "汉服，古风"],
    "cp949": ["창가에 앉아 있는 고양이", "1girl, 한복, 미소", "고양이"],
    "cp950": ["一隻橘貓躺在窗台上", "1girl, 紅色洋裝, 微笑", "台灣夜市"],
}


@pytest.fixture
def read(tmp_path):
    return lambda content: read_caption(put(tmp_path / "a.txt", content))


def variants(*lines, trigger="", **settings):
    return caption_variants(
        Caption(lines), DataFolder(path=".", trigger=trigger), DataSettings(**settings)
    )


@pytest.mark.parametrize("text", ["a red door", "猫, рыжий кот, café 🐈"])
@pytest.mark.parametrize("mark", ["\ufeff", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_with_and_without_a_mark(read, encoding, mark, text):
    caption = read(f"{mark}{text}\r\n".encode(encoding))
    assert caption.text == text
    assert caption.guessed_encoding == (None if mark or encoding == "utf-8" else encoding)


@pytest.mark.parametrize("pattern", ["{}", "ohwx woman, {}, looking at viewer, outdoors"])
@pytest.mark.parametrize(("page", "text"), [(page, t) for page in TYPED for t in TYPED[page]])
def test_legacy_code_pages_give_what_was_typed(read, page, text, pattern):
    caption = read(pattern.format(text).encode(page))
    assert caption.text == pattern.format(text)
    assert text.encode(page).decode(caption.guessed_encoding) == text


@pytest.mark.parametrize(
    "content",
    [
        "ohwx man, in a café\0\0\0".encode(),
        "ohwx\xa0man, in a cafe\u0301".encode(),
        "\x1b[?25l\x1b[1;32mohwx man\x1b[0m, in a café".encode(),
    ],
)
def test_what_other_programs_slip_in_is_removed(read, content):
    assert read(content).text == "ohwx man, in a café"


@pytest.mark.parametrize("content", [b"a cat\x1a\r\n", b"\x1b[1ma cat\x1b[0m"])
def test_end_marks_and_colours_do_not_make_a_short_caption_binary(read, content):
    assert read(content).text == "a cat"


def test_vietnamese_tone_marks_join_their_letters(read):
    stored = "mô\u0323t cô gái mă\u0323c áo dài tră\u0301ng"
    assert read(stored.encode("cp1258")).text == unicodedata.normalize("NFC", stored)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\u2028", "\n\ufeff"])
def test_lines_are_stripped_and_joined(read, end):
    caption = read(f"  a door. \t{end}{end}\xa0red, bricks{end}\x1a".encode())
    assert caption.choices("join") == ("a door. red, bricks",)
    assert caption.choices("first") == ("a door.",)
    assert caption.choices("random") == ("a door.", "red, bricks")


@pytest.mark.parametrize("content", [b"", b" \r\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
@pytest.mark.parametrize("mode", ["join", "first", "random"])
def test_an_empty_file_is_an_empty_caption(read, content, mode):
    assert read(content).choices(mode) == ("",)


def test_a_long_caption_is_kept_whole_up_to_the_limit(read):
    assert len(read(b"x" * MAX_CAPTION_BYTES).text) == MAX_CAPTION_BYTES
    with pytest.raises(UnusableCaption, match="limit of 256 KiB"):
        read(b"x" * (MAX_CAPTION_BYTES + 1))


@pytest.mark.parametrize(
    "content",
    [
        encoded(quarters()),
        encoded(quarters(), "JPEG"),
        b"{\\rtf1\\ansi a cat}",
        "a cat".encode("utf-16")[:-1],
        "рыжий кот на окне".encode()[:-1],
    ],
    ids=["PNG", "JPEG", "RTF", "cut UTF-16", "cut UTF-8"],
)
def test_what_is_not_text_is_never_trained_on(read, content):
    with pytest.raises(UnusableCaption, match="UTF-8"):
        read(content)


@given(st.binary(max_size=40))
def test_any_bytes_give_clean_text_or_a_clear_error(tmp_path_factory, content):
    try:
        text = read_caption(put(tmp_path_factory.getbasetemp() / "any.txt", content)).text
    except UnusableCaption:
        return
    assert b"\0" not in text.encode()
    assert text == text.strip()


@pytest.mark.parametrize(
    ("text", "trigger", "expected"),
    [
        ("a cat", "ohwx", "ohwx, a cat"),
        ("", "ohwx", "ohwx"),
        ("a photo of OHWX, smiling", "ohwx", "a photo of OHWX, smiling"),
        ("a party", "art", "art, a party"),
        ("一只ohwx猫", "ohwx", "一只ohwx猫"),
        ("a cat", "c++ (style)", "c++ (style), a cat"),
        ("[trigger] and [trigger]", r"a\1", r"a\1 and a\1"),
        ("[trigger], a [trigger] cat", "", "a cat"),
        ("a cat", "", "a cat"),
    ],
)
def test_the_trigger_is_there_once(text, trigger, expected):
    assert with_trigger(text, trigger) == expected


def test_every_random_line_gets_the_trigger():
    assert variants("a", "b", "a", trigger="x", caption_lines="random") == ("x, a", "x, b")


@pytest.mark.parametrize(
    ("settings", "fixed"),
    [({}, 0), ({"keep_tags": 2}, 2), ({"trigger": "x"}, 1), ({"trigger": "x, y"}, 2)],
)
def test_shuffling_keeps_every_tag_and_the_leading_ones_in_place(settings, fixed):
    plain, *others = variants(
        "a, b, c, d, 1,000 e, f", shuffle_tags=True, tag_orders=20, **settings
    )
    tags = plain.split(", ")
    orders = [other.split(", ") for other in others]
    assert plain.endswith("a, b, c, d, 1,000 e, f")
    assert len(set(others)) == 20
    assert all(order[:fixed] == tags[:fixed] and sorted(order) == sorted(tags) for order in orders)
    assert len({order[fixed] for order in orders}) > 1


def test_few_tags_give_few_orders():
    assert variants("a, b", shuffle_tags=True) == ("a, b", "b, a")
    assert variants("猫，狗", shuffle_tags=True) == ("猫，狗", "狗, 猫")
    assert variants("a,b", shuffle_tags=True, keep_tags=5) == ("a,b",)
    assert variants(shuffle_tags=True, trigger="x") == ("x",)
    assert variants(shuffle_tags=True) == ("",)
