"""Decodes and encodes clips with PyAV, which only an engine's environment has."""

import contextlib
import io
import itertools
import math
import statistics
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image

from impasto.dataset.media.cicp import converted, from_code_points
from impasto.dataset.media.formats import COPY_AGAIN
from impasto.dataset.media.timing import Timing, UnreadableClip, between, retimed
from impasto_system.actions import action

TimedFrames = Iterator[tuple[float, av.VideoFrame]]

# An allowlist, since FFmpeg would open all that is listed in a playlist named like a clip.
_CONTAINERS = (
    "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg,gif,mxf,dv,rm,wtv,nut,ivf,yuv4mpegpipe"
)
# FFmpeg's own decoders of these codecs drop the alpha plane.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# The lengths of a transport stream's packets, each with the place of its sync byte.
_TS_PACKETS = {188: 0, 192: 4, 204: 0}
# Decoding all of a long clip would take minutes, so the rest of it is only read.
_DECODED_SECONDS = 30
_FADE_IN_SECONDS = 2
_LEADS_SECONDS = (2, 16)
_BLANK_CONTRAST = 8
# Before version 19, PyAV refuses a clip whose tags are not UTF-8 unless it is told otherwise.
_ANY_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# FFmpeg's numbers for a frame's matrix and range.
_BT709, _UNSPECIFIED, _FCC, _BT601 = 1, 2, 4, 5
_SCALER_MATRICES = {1: 1, 4: 4, 7: 7, 9: 9, 10: 9}
_LIMITED, _FULL = 1, 2
# The transpose for each display matrix, keyed by the signs of its upper-left 2 x 2 entries.
_UPRIGHT = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
# The best first. FFmpeg always has the last, even when built without GPL parts.
_ENCODERS = {
    "libx264": {"crf": "14", "preset": "veryfast"},
    "libopenh264": {},
    "mpeg4": {},
}


def measure(path: Path) -> Timing:
    """Time a clip. The whole file is read, to detect truncation."""
    times: list[float] = []
    end = last_length = sound_packet = 0.0
    with _opened(path) as (container, stream):
        for packet in container.demux():
            time, length = _span(packet)
            end = max(end, (time or 0) + length)
            if packet.stream.index != stream.index:
                # A container's duration may include the audio decoder's priming packet.
                sound_packet = max(sound_packet, length if packet.stream.type == "audio" else 0)
                continue
            if packet.is_corrupt:
                raise _damaged("a frame is incomplete")
            if times and times[-1] - times[0] > _DECODED_SECONDS:
                if time is not None:
                    times.append(time)
                continue
            for frame in stream.decode(packet):
                if frame.is_corrupt:
                    raise _damaged("a frame is incomplete")
                times.append(_time_of(frame, stream, times[-1] if times else None))
            last_length = length or last_length
        if not times:
            raise _damaged("it has no frames")
        times.sort()
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        gap = (statistics.median(gaps) if gaps else last_length) or _usual_gap(stream)
        slack = max([gap, sound_packet, *gaps[-8:]])
        _require_whole(container, stream, max(end, times[-1] + gap), slack)
        if container.format.name == "mpegts" and not _ends_on_a_packet(path):
            raise UnreadableClip(f"it is cut off after {times[-1] - times[0]:.1f} s", COPY_AGAIN)
    return Timing(len(times), round(times[-1] - times[0] + gap, 4))


def read_retimed(
    path: Path, fps: float, count: int, start: float = 0, end: float = math.inf
) -> Iterator[Image.Image]:
    """Yield `count` frames as the clip plays at `fps` from `start`, upright, in square pixels."""
    with playing(path, start, end) as (viewer, frames):
        shown, picture = None, None
        for frame in itertools.islice(retimed(frames, fps), count):
            if picture is None or frame is not shown:
                shown, picture = frame, viewer.picture(frame)
            yield picture


def read_poster(path: Path, start: float = 0, end: float = math.inf) -> Image.Image:
    """Read the frame at `start`; or where the clip fades in, the first that shows something."""
    with playing(path, start, end) as (viewer, frames):
        for time, frame in frames:
            picture = viewer.picture(frame)
            levels = np.asarray(picture.convert("L"))
            if np.ptp(levels) > _BLANK_CONTRAST:
                return picture
            if time > _FADE_IN_SECONDS:
                break
    return next(read_retimed(path, 1, 1, start, end))


@contextlib.contextmanager
def playing(
    path: Path, start: float, end: float, threads: bool = False
) -> Iterator[tuple["Viewer", TimedFrames]]:
    """Open a clip for its frames from `start` to `end`, each with its time after the first."""
    # A transport stream has no index, so a seek may land after the keyframe that it needs.
    for lead in (0, *_LEADS_SECONDS, start):
        with _opened(path) as (container, stream):
            if threads:
                stream.thread_type = "AUTO"
            viewer = Viewer(stream)
            frames, gap = _timed(container, viewer, max(0, start - lead)), _usual_gap(stream)
            first = next(frames, None)
            if first and (first[0] <= start + gap / 2 or lead >= start):
                frames = itertools.chain([first], frames)
                is_whole = start == 0 and end == math.inf
                yield viewer, frames if is_whole else between(frames, start, end, gap)
                return
    raise _damaged("it has no frames")


def encode_mp4(frames: NDArray[np.uint8], fps: float) -> bytes:
    """Encode `T, H, W, 3` frames. An odd side grows by a pixel, since players need even ones."""
    frames = np.pad(frames, [(0, 0), *((0, n % 2) for n in frames.shape[1:3]), (0, 0)], "edge")
    codec = next(name for name in _ENCODERS if name in av.codecs_available)
    content = io.BytesIO()
    with av.open(content, "w", "mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream(codec, rate, _ENCODERS[codec])
        assert isinstance(stream, VideoStream)
        context = stream.codec_context
        context.height, context.width = frames.shape[1:3]
        context.pix_fmt = "yuv420p"
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = _LIMITED
        context.thread_count = 1  # So that the same frames give the same file on any machine.
        if not _ENCODERS[codec]:
            context.bit_rate = max(10**6, round(context.width * context.height * fps))
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace=_BT709, dst_color_range=_LIMITED
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return content.getvalue()


class Viewer:
    """Decodes frames as a player shows them: with colour tags, pixel aspect and rotation."""

    def __init__(self, stream: VideoStream) -> None:
        self.stream = stream
        self._transpose: Image.Transpose | None = None
        # Save the container's colour tags now, since decoding overwrites them.
        self._of_container = _colour_tags(stream)

    def _begin(self, first: av.VideoFrame) -> None:
        if (matrix := first.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
            largest = max(map(abs, (a, b, c, d))) or 1
            a, b, c, d = (round(value / largest) for value in (a, b, c, d))
            self._transpose = _UPRIGHT.get((a, b, c, d))

    def frames(self, container: InputContainer) -> Iterator[av.VideoFrame]:
        alpha_decoder, has_begun = _alpha_decoder(self.stream), False
        for packet in container.demux(self.stream):
            # Only the stream's own decoder passes on what the container says of rotation.
            frames = [] if alpha_decoder and has_begun else self.stream.decode(packet)
            if frames and not has_begun:
                self._begin(frames[0])
                has_begun = True
            yield from alpha_decoder.decode(packet) if alpha_decoder else frames

    def picture(self, frame: av.VideoFrame, longest_side: int | None = None) -> Image.Image:
        scale = min(1, (longest_side or math.inf) / max(frame.width, frame.height))
        tags = zip(_colour_tags(self.stream), self._of_container, strict=True)
        primaries, curve, matrix = (outer if own == _UNSPECIFIED else own for own, outer in tags)
        space = from_code_points(primaries, curve)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        shallow, deep = ("rgba", "rgba64le") if has_alpha else ("rgb24", "rgb48le")
        samples = frame.reformat(
            width=max(1, round(frame.width * scale)),
            height=max(1, round(frame.height * scale)),
            format=deep if space else shallow,
            src_colorspace=_matrix(frame, matrix),
            # RGB has no matrix, but PyAV 14 applies src_colorspace only if this value differs.
            dst_colorspace=_FCC,
            src_color_range=frame.color_range,
            dst_color_range=_FULL,
        ).to_ndarray()
        picture = Image.fromarray(converted(samples[..., :3], space) if space else samples)
        if space and has_alpha:
            picture.putalpha(Image.fromarray((samples[..., 3] // 256).astype(np.uint8)))
        if (shape := self.stream.sample_aspect_ratio or 1) != 1:
            size = max(1, round(picture.width * shape)), picture.height
            picture = picture.resize(size, Image.Resampling.LANCZOS)
        return picture if self._transpose is None else picture.transpose(self._transpose)


def _colour_tags(stream: VideoStream) -> tuple[int, int, int]:
    context = stream.codec_context
    return context.color_primaries, context.color_trc, context.colorspace


def _alpha_decoder(stream: VideoStream) -> av.VideoCodecContext | None:
    name = _ALPHA_DECODERS.get(stream.codec_context.name)
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if name is None or tags.get("alpha_mode") != "1":
        return None
    if name not in av.codecs_available:
        cause = "it is transparent, and this PyAV has no libvpx to read that"
        raise UnreadableClip(cause, "Export it as ProRes 4444.", action("renew PyAV", "setup"))
    decoder = av.CodecContext.create(name, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    return decoder


def _matrix(frame: av.VideoFrame, of_stream: int) -> int:
    stated = of_stream if frame.colorspace == _UNSPECIFIED else frame.colorspace
    if stated == _UNSPECIFIED:  # Guess by size, as players do, in either orientation.
        short, long = sorted((frame.width, frame.height))
        return _BT709 if long >= 1280 or short > 576 else _BT601
    return _SCALER_MATRICES.get(stated, _BT601)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    options = {"format_whitelist": _CONTAINERS}
    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=options, **_ANY_TAGS) as container,
        ):
            if not container.streams.video:
                raise UnreadableClip("it holds no video", "Remove it.")
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or not stream.codec_context:
                raise UnreadableClip("its codec cannot be read", "Export it as an H.264 MP4.")
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        raise _damaged(getattr(error, "strerror", None) or str(error)) from error


def _timed(container: InputContainer, viewer: Viewer, seek_to: float) -> TimedFrames:
    """Yield deinterlaced frames from a keyframe near `seek_to`, timed from the clip's first."""
    stream, decoded = viewer.stream, viewer.frames(container)
    if (first := next(decoded, None)) is None:
        return
    origin = _time_of(first, stream, None)
    # After a seek in a program stream, FFmpeg guesses the timestamps, and may be frames off.
    can_seek = _has_timestamps(first, stream) and container.format.name != "mpeg"
    if seek_to and stream.time_base and can_seek:
        container.seek(math.ceil((origin + seek_to) / stream.time_base), stream=stream)
        decoded = itertools.dropwhile(lambda frame: not frame.key_frame, viewer.frames(container))
    else:
        decoded = itertools.chain([first], decoded)
    times: deque[float] = deque()

    def noting_times() -> Iterator[av.VideoFrame]:
        time = None
        for frame in decoded:
            time = _time_of(frame, stream, time)
            times.append(time)
            yield frame

    # A broadcast may change size or interlacing midway, and a filter graph takes one layout.
    for (is_interlaced, *_), frames in itertools.groupby(noting_times(), _layout):
        for frame in _deinterlaced(frames) if is_interlaced else frames:
            yield times.popleft() - origin, frame


def _layout(frame: av.VideoFrame) -> tuple[bool, int, int, str]:
    return frame.interlaced_frame, frame.width, frame.height, frame.format.name


def _deinterlaced(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Deinterlace to one output frame per input frame, timed at its first field."""
    graph = av.filter.Graph()
    for number, frame in enumerate(itertools.chain(frames, [None])):
        if frame and number == 0:
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
            )
            deinterlacer = graph.add("bwdif", "mode=send_frame")
            graph.link_nodes(source, deinterlacer, graph.add("buffersink")).configure()
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.vpull()


def _has_timestamps(frame: av.VideoFrame, stream: VideoStream) -> bool:
    # AVI stores no presentation timestamps, and those that FFmpeg makes up can be out of order.
    return frame.pts is not None and stream.container.format.name != "avi"


def _time_of(frame: av.VideoFrame, stream: VideoStream, last: float | None) -> float:
    if not (stream.time_base and _has_timestamps(frame, stream)):
        return 0 if last is None else last + _usual_gap(stream)
    return float((frame.pts or 0) * stream.time_base)


def _usual_gap(stream: VideoStream) -> float:
    return float(1 / (stream.guessed_rate or stream.average_rate or 25))


def _span(packet: "av.Packet[Any]") -> tuple[float | None, float]:
    unit = packet.time_base or 0
    stamp = packet.dts if packet.pts is None else packet.pts
    return None if stamp is None else float(stamp * unit), float((packet.duration or 0) * unit)


def _require_whole(container: InputContainer, stream: VideoStream, end: float, gap: float) -> None:
    """Refuse a file that is shorter than its header says."""
    promised = (container.duration or 0) / av.time_base
    if container.format.name == "avi":
        promised = float(stream.frames * (stream.time_base or 0))
    if end < promised - max(0.1, 2 * gap):
        raise UnreadableClip(f"it is cut off after {end:.1f} of {promised:.1f} s", COPY_AGAIN)


def _ends_on_a_packet(path: Path) -> bool:
    """Tell whether a transport stream, which states no length, ends with a whole packet."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 3 * max(_TS_PACKETS)))
        tail = file.read()
    return any(tail[at - 3 * length :: length] == b"GGG" for length, at in _TS_PACKETS.items())


def _damaged(detail: str) -> UnreadableClip:
    detail = detail[0].lower() + detail[1:]
    return UnreadableClip(f"it is cut off, damaged or not a clip ({detail})", COPY_AGAIN)
