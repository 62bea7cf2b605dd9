"""Small clips whose right reading is known, written without the product's encoder."""

from fractions import Fraction

import av
import av.filter
import numpy as np

from tests.support.pictures import SIZE, quarters

# The weights of red and blue in brightness, and FFmpeg's number for that matrix.
BT601, BT709, BT2020 = (0.299, 0.114, 6), (0.2126, 0.0722, 1), (0.2627, 0.0593, 9)
_UNIT = Fraction(1, 9600)


def counter(count, size=SIZE):
    """Frames that `numbers_in` tells apart."""
    return [quarters([[4 * n] * 3, [255] * 3, [0] * 3, [128] * 3], size) for n in range(count)]


def numbers_in(frames):
    return [round(frame[2:8, 2:8].mean() / 4) for frame in frames]


def film(path, frames, fps=16, *, times=None, matrix=BT601, full=False, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=how.get("options", {})) as container:
        codec = how.get("codec", "libx264")
        options = {
            "libx264": {"crf": "8"},
            "libvpx": {"qmin": "0", "qmax": "4", "crf": "4", "b": "1M"},
        }.get(codec, {})
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
        stream.height, stream.width = frames[0].shape[:2]
        context = stream.codec_context
        stream.pix_fmt, context.color_range = "yuv420p", 2 if full else 1
        if how.get("tagged", True):
            context.colorspace = matrix[2]
        context.color_trc = how.get("curve", 2)
        context.color_primaries = how.get("primaries", 2)
        if times:
            context.time_base = _UNIT
        if "pixel_shape" in how:
            context.sample_aspect_ratio = how["pixel_shape"]
        if "rotation" in how:
            stream.set_display_rotation(how["rotation"], hflip=how.get("mirror", False))
        if seconds := how.get("sound"):
            _add_silence(container, seconds)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(_planes(pixels, matrix, full), "yuv420p")
            if times:
                frame.pts, frame.time_base = round(times[number] / _UNIT), _UNIT
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def plain_film(path, frames, codec, layout, options, fields=None, **tags):
    """FFmpeg converts the colours. `fields` is the field order of an interlaced clip."""
    height, width, channels = frames[0].shape
    if fields:
        options = options | {"flags": "+ildct+ilme"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options)
        stream.height, stream.width, stream.pix_fmt = height, width, layout
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_buffer(width=width, height=height, format=layout, time_base=Fraction(1, 25)),
            graph.add("setfield", {"tt": "tff", "bb": "bff", None: "prog"}[fields]),
            graph.add("buffersink"),
        ).configure()
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if channels == 4 else "rgb24")
            frame.pts = number
            graph.push(frame.reformat(format=layout))
            container.mux(stream.encode(graph.pull()))
        container.mux(stream.encode(None))


def _add_silence(container, seconds):
    sound = container.add_stream("aac", 8000, layout="mono")
    samples = np.zeros((1, 8000 * seconds), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*sound.encode(frame), *sound.encode(None)])


def _planes(pixels, matrix, full):
    red, green, blue = np.moveaxis(pixels / 255, -1, 0)
    of_red, of_blue, _ = matrix
    light = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    colours = (blue - light) / (2 - 2 * of_blue), (red - light) / (2 - 2 * of_red)
    planes = [255 * light if full else 16 + 219 * light]
    planes += [128 + (255 if full else 224) * colour[::2, ::2] for colour in colours]
    flat = np.concatenate([plane.ravel() for plane in planes])
    return flat.round().astype(np.uint8).reshape(-1, pixels.shape[1])
