"""Times a first and a second scan of 1,000 and of 10,000 pictures, each in a new process.

Usage: python benchmarks/scan.py [SMALL LARGE]
Gives medians of three, and fails if the time grows over 1.2 times as fast as the folder.
"""

import argparse
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

SIZES = ((768, 512), (512, 768), (640, 640))
PICTURES_PER_FOLDER = 500
ALLOWED_GROWTH = 1.2
ROUNDS = 3


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_mib: float


def write_pictures(folder: Path, count: int) -> None:
    from impasto.dataset.media.pictures import read_picture
    from impasto.dataset.synthetic import paint_sunsets

    originals = []
    for path in paint_sunsets(folder / ".originals", 30, SIZES):
        jpeg = io.BytesIO()
        read_picture(path).save(jpeg, "JPEG", quality=95)
        originals.append((jpeg.getvalue(), path.with_suffix(".txt").read_bytes()))
    for number in range(count):
        picture, caption = originals[number % len(originals)]
        path = folder / str(number // PICTURES_PER_FOLDER) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(picture + b"%d" % number)  # No two files are the same.
        path.with_suffix(".txt").write_bytes(caption)


def scan(folder: Path, count: int, home: Path) -> Cost:
    from impasto.dataset.folders.scan import scan_folder

    os.environ["IMPASTO_HOME"] = str(home)
    wall, cpu = time.perf_counter(), time.process_time()
    items = scan_folder(folder).items
    cost = Cost(time.perf_counter() - wall, time.process_time() - cpu, peak_mib())
    if sum(item.usable for item in items) != count:
        raise RuntimeError(f"The scan did not find {count} usable pictures.")
    return cost


def peak_mib() -> float:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """A child inherits this process's peak memory, so this one imports nothing large."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=int, nargs="?", default=1_000)
    parser.add_argument("large", type=int, nargs="?", default=10_000)
    counts = parser.parse_args()
    costs = {}
    print("| Pictures | Scan | Wall (s) | CPU (s) | Peak memory (MiB) |\n|---|---|---|---|---|")
    for count in (counts.small, counts.large):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "pictures")
            in_new_process(write_pictures, folder, count)
            for turn in ("first", "second"):
                homes = [Path(scratch, f"home-{number}") for number in range(ROUNDS)]
                rounds = [in_new_process(scan, folder, count, home) for home in homes]
                wall, cpu, peak = costs[count, turn] = Cost(*map(median, zip(*rounds, strict=True)))
                print(f"| {count:,} | {turn} | {wall:.2f} | {cpu:.2f} | {peak:.0f} |")
    small, large = costs[counts.small, "first"], costs[counts.large, "first"]
    growth = large.cpu_seconds / small.cpu_seconds
    wall_growth = large.wall_seconds / small.wall_seconds
    print(f"\nFirst scan: {growth:.1f} times the CPU time, {wall_growth:.1f} times the wall time.")
    if growth > ALLOWED_GROWTH * counts.large / counts.small:
        sys.exit("That is slower than linear.")


if __name__ == "__main__":
    main()
