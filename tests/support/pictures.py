"""Small pictures whose right reading is known: four flat quarters."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image

from impasto.dataset.examples.training_set import build_training_set
from impasto.settings.schema import Settings

COLOURS = [(210, 50, 40), (60, 170, 80), (50, 80, 200), (230, 200, 60)]
WHITE = (255, 255, 255)
SIZE = (96, 64)


def quarters(values=COLOURS, size=SIZE, dtype=np.uint8):
    corners = np.array(values, dtype=dtype).reshape(2, 2, -1)
    return np.kron(corners, np.ones((size[1] // 2, size[0] // 2, 1), dtype=dtype)).squeeze()


def coded(colours, primaries, curve, brighter=1):
    """sRGB colours as signals from 0 to 1 in another CICP space. HDR white is at 203 nits."""
    from_srgb = {
        1: np.eye(3),
        9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]],
        12: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
    }
    light = brighter * ((np.array(colours) / 255 + 0.055) / 1.055) ** 2.4
    light = light @ np.transpose(from_srgb[primaries])
    if curve == 16:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if curve == 18:
        scene = 0.203 * light * (0.203 * light @ [[0.2627], [0.678], [0.0593]]) ** (-1 / 6)
        upper = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return light if curve == 8 else 1.055 * light ** (1 / 2.4) - 0.055


def encoded(picture, kind="PNG", **options):
    image = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    buffer = io.BytesIO()
    if kind == "HEIF":
        # Not through Pillow: registering this plugin would replace the product's decoder.
        pillow_heif.from_bytes(image.mode, image.size, image.tobytes()).save(buffer, **options)
    else:
        image.save(buffer, kind, **options)
    return buffer.getvalue()


def png(size, depth, colour_type, rows, key=None):
    """A PNG in a layout that Pillow does not write."""
    chunks = [(b"IHDR", struct.pack(">2I5B", *size, depth, colour_type, 0, 0, 0))]
    if key:
        chunks.append((b"tRNS", struct.pack(f">{len(key)}H", *key)))
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows))), (b"IEND", b"")]
    framed = (
        len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)
        for name, body in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def put(path, content=None, caption=None):
    """Write a file; unless given, a picture that differs from that of any other name."""
    if content is None:
        pixels = quarters()
        pixels[0, :4, 0] = list(zlib.crc32(path.name.encode(errors="replace")).to_bytes(4))
        content = encoded(pixels)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path


def build(folders, pictures=None, seed=0, **data):
    settings = Settings(
        data={"folders": folders, "resolution": 64, **data},
        validation={"pictures": pictures},
        train={"seed": seed},
    )
    return build_training_set(settings, bucket_step=16)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def assert_shows(picture, colours=COLOURS, within=12):
    assert picture.mode == "RGB"
    spots = [(picture.width * x // 4, picture.height * y // 4) for y in (1, 3) for x in (1, 3)]
    seen = [picture.getpixel(spot) for spot in spots]
    expected = [(level,) * 3 if isinstance(level, int) else level for level in colours]
    assert np.abs(np.array(seen) - expected).max() <= within, seen
