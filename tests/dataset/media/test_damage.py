import pytest

from impasto.dataset.folders.notices import file_notices
from tests.support.pictures import encoded, put
from tests.support.scans import photo, scanned

LAYOUTS = [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_jpeg_with_a_lost_sector_is_skipped(tmp_path, layout, mode):
    whole = encoded(photo("astronaut.png").convert(mode), "JPEG", quality=92, **layout)
    put(tmp_path / "whole.jpg", whole)
    for at in (len(whole) // 3, len(whole) // 2, len(whole) - 4098):
        put(tmp_path / f"{at}.jpg", whole[:at] + bytes(4096) + whole[at + 4096 :])
    *damaged, sound = scanned(tmp_path).items
    assert sound.usable
    assert ["damaged" in (item.problem or "") for item in damaged] == [True] * 3


def test_what_cameras_leave_in_a_sound_jpeg_does_not_cost_it(tmp_path):
    whole = encoded(photo("astronaut.png"), "JPEG")
    put(tmp_path / "padded.jpg", whole[:-2] + bytes(500) + whole[-2:])
    put(tmp_path / "header.jpg", whole.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    put(tmp_path / "trailer.jpg", whole + b"motion photo" * 99)
    put(tmp_path / "stray.jpg", whole[:-2] + b"abcdefghijklmnop" + whole[-2:])
    scan = scanned(tmp_path)
    assert all(item.usable for item in scan.items)
    (notice,) = file_notices(scan)
    assert "may be damage: stray.jpg." in notice


def test_a_png_with_changed_pixels_is_skipped(tmp_path):
    content = bytearray(encoded(photo("astronaut.png"), compress_level=0))
    content[-30] ^= 0xFF
    # The checksum of the zlib stream is moved to a chunk of its own, which Pillow never reads.
    at = content.rindex(b"IDAT") - 4
    content[at : at + 4] = (int.from_bytes(content[at : at + 4]) - 4).to_bytes(4)
    content[-20:-12] = content[-16:-12] + b"\0\0\0\4IDAT" + content[-20:-16] + bytes(4)
    put(tmp_path / "a.png", content)
    assert "checksum is wrong" in scanned(tmp_path).items[0].problem
