"""Times a first and a second scan of 1,000 and of 10,000 pictures, each in a new process.

Usage: python benchmarks/scan.py [SMALL LARGE]
Gives medians of three, and fails if the time grows over 1.2 times as fast as the folder.
"""

import io
import os
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import in_new_process, print_header, print_row, small_and_large, timed

SIZES = ((768, 512), (512, 768), (640, 640))
PICTURES_PER_FOLDER = 500
ALLOWED_GROWTH = 1.2
ROUNDS = 3


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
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
    from impasto.settings.data import DataFolder

    os.environ["IMPASTO_HOME"] = str(home)
    wall, cpu, found = timed(scan_folder, DataFolder(path=folder))
    if sum(item.usable for item in found.items) != count:
        raise RuntimeError(f"The scan did not find {count} usable pictures.")
    return Cost(wall, cpu, peak_mib())


def peak_mib() -> float:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    small, large = small_and_large(__doc__)
    costs = {}
    print_header("Pictures", "Scan", "Wall (s)", "CPU (s)", "Peak memory (MiB)")
    for count in (small, large):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "pictures")
            in_new_process(write_pictures, folder, count)
            for which in ("first", "second"):
                homes = [Path(scratch, f"home-{number}") for number in range(ROUNDS)]
                rounds = [in_new_process(scan, folder, count, home) for home in homes]
                cost = costs[count, which] = Cost(*map(median, zip(*rounds, strict=True)))
                print_row(f"{count:,}", which, cost.wall_s, cost.cpu_s, round(cost.peak_mib))
    growth = costs[large, "first"].cpu_s / costs[small, "first"].cpu_s
    wall_growth = costs[large, "first"].wall_s / costs[small, "first"].wall_s
    print(f"\nFirst scan: {growth:.1f} times the CPU time, {wall_growth:.1f} times the wall time.")
    if growth > ALLOWED_GROWTH * large / small:
        sys.exit("That is slower than linear.")


if __name__ == "__main__":
    main()
