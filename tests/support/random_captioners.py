"""Small ONNX graphs with the published models' contracts, whose answers show what they were fed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from impasto.captioning.convert.builder import FLOAT, building

# By the order of the scores: name, category. The ids are out of order, as in the real list.
TAGS = [
    ("general", 9),
    ("blue_theme", 0),
    ("green_theme", 0),
    ("red_theme", 0),
    ("white_corner", 0),
    ("^_^", 0),
    ("hatsune_miku_(cosplay)", 4),
]


def save_tagger(
    folder: Path, batch: int | str = "batch", tags: Sequence[tuple[str, int]] = TAGS
) -> Path:
    """Colour tags score the centre pixel's channels over 255; the corner's mean scores its own."""
    folder.mkdir(parents=True, exist_ok=True)
    with building(folder / "model.onnx") as graph:
        pixels = graph.input("input", FLOAT, [batch, 448, 448, 3])
        flat = graph.reshape(pixels, 0, -1, 3)
        picked = graph.op("Gather", flat, graph.constant([224 * 448 + 224, 0]), axis=1)
        mixing = np.zeros((6, len(TAGS)))
        mixing[[0, 1, 2], [1, 2, 3]] = 1
        mixing[3:, 4] = 1 / 3
        mixing[1, 5], mixing[0, 6] = 0.5, 0.9
        scores = graph.op("MatMul", graph.reshape(picked, 0, 6), graph.weight(mixing / 255))
        scores = graph.op("Add", scores, graph.weight(np.eye(len(TAGS))[0]))
        graph.output("output", scores, [batch, len(TAGS)])
    rows = (f"{900 - row},{name},{category},5\n" for row, (name, category) in enumerate(tags))
    (folder / "selected_tags.csv").write_text("tag_id,name,category,count\n" + "".join(rows))
    return folder


def save_masker(
    path: Path, around: tuple[float, float] = (0.0, 0.0), logits: bool = True, side: int = 64
) -> Path:
    """The subject is where the red input lies within 0.05 of `around[0]`, and the blue of [1]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with building(path) as graph:
        pixels = graph.input("input_image", FLOAT, [1, 3, side, side])
        pair = graph.op("Gather", pixels, graph.constant([0, 2]), axis=1)
        off = graph.op("Abs", graph.op("Sub", pair, graph.weight(np.reshape(around, (2, 1, 1)))))
        worst = graph.op("ReduceMax", off, graph.constant([1]))
        answer = graph.op("Sub", graph.constant(0.05, np.float32), worst)
        answer = graph.op("Mul", answer, graph.constant(400, np.float32))
        answer = answer if logits else graph.op("Sigmoid", answer)
        graph.output("output_image", answer, [1, 1, side, side])
    return path


SUBJECT = (200, 100, 40)
IMAGENET_SUBJECT = ((200 / 255 - 0.485) / 0.229, (40 / 255 - 0.406) / 0.225)


def subject_on_dark(size: tuple[int, int] = (256, 128)) -> Image.Image:
    """The subject fills the top right quarter."""
    picture = Image.new("RGB", size, (10, 20, 90))
    picture.paste(SUBJECT, (size[0] // 2, 0, size[0], size[1] // 2))
    return picture


def save_pictures(folder: Path, **colours: str | tuple[int, int, int]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, colour in colours.items():
        Image.new("RGB", (64, 64), colour).save(folder / f"{name}.png")
    return folder


def save_detector(file: Path) -> str:
    """It has YuNet's inputs and outputs. A red cell of 32 px is a face of twice that size."""
    with building(file) as graph:
        pixels = graph.input("input", FLOAT, [1, 3, 640, 640])
        red = graph.op("Gather", pixels, graph.constant([2]), axis=1)
        for stride in (8, 16, 32):
            cells, window = (640 // stride) ** 2, [stride, stride]
            mean = graph.op("AveragePool", red, kernel_shape=window, strides=window)
            share = graph.weight(np.array([(stride == 32) / 255]))
            score = graph.op("Mul", graph.reshape(mean, 1, cells, 1), share)
            nothing = graph.op("Mul", score, graph.weight(np.zeros(4)))
            box = graph.op("Add", nothing, graph.weight(np.array([0.5, 0.5, *np.log([2, 2])])))
            graph.output(f"cls_{stride}", score, [1, cells, 1])
            graph.output(f"obj_{stride}", score, [1, cells, 1])
            graph.output(f"bbox_{stride}", box, [1, cells, 4])
    return str(file)
