"""What the benchmarks share. It imports nothing large, since a child inherits the peak memory."""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)


def small_and_large(doc: str | None) -> tuple[int, int]:
    """Read two numbers of pictures from the command line."""
    parser = parser_for(doc)
    parser.add_argument("small", type=int, nargs="?", default=1_000)
    parser.add_argument("large", type=int, nargs="?", default=10_000)
    options = parser.parse_args()
    return options.small, options.large


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, with an empty home in it: no cache, no history and no queue."""
    with tempfile.TemporaryDirectory(prefix="impasto-benchmark-") as name:
        scratch = Path(name).resolve()
        os.environ["IMPASTO_HOME"] = str(scratch / "home")
        yield scratch


def train_command(model: Path, photos: Path, run: Path, settings: Iterable[str]) -> list[str]:
    places = [f"--model={model}", f"--data={photos}", f"--out={run}", "--trigger=ohwx"]
    return [sys.executable, "-m", "impasto", "train", *places, *(f"--set={s}" for s in settings)]


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(function: Callable[..., T], *arguments: object) -> tuple[float, float, T]:
    """Return a call's seconds on the clock, its seconds of CPU, and its result."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu, result


def print_header(*titles: str) -> None:
    """Begin a Markdown table."""
    print_row(*titles)
    print_row(*("---" for _ in titles))


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
