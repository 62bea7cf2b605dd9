"""Reads clips for a front end that lacks PyAV. An answer is a line of JSON, then any pixels."""

import json
import sys
from pathlib import Path
from typing import Any

from impasto.dataset.media import video
from impasto.dataset.media.timing import UnreadableClip


def _answer(task: str, path: Path) -> tuple[dict[str, Any], bytes]:
    try:
        if task == "measure":
            return {"timing": video.measure(path)}, b""
        poster = video.read_poster(path)
    except UnreadableClip as error:
        return {"error": [error.cause, error.remedy]}, b""
    return {"mode": poster.mode, "size": poster.size}, poster.tobytes()


def main() -> None:
    for line in sys.stdin.buffer:
        task, path = json.loads(line)
        answer, pixels = _answer(task, Path(path))
        sys.stdout.buffer.write(json.dumps(answer | {"bytes": len(pixels)}).encode() + b"\n")
        sys.stdout.buffer.write(pixels)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
