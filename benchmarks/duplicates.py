"""Times the search for duplicates among 1,000 and among 10,000 pictures.

Usage: python benchmarks/duplicates.py [SMALL LARGE]
The pictures are sunsets of one style, which are far harder to tell apart than photos. One in ten
is a smaller, mirrored JPEG copy of another. Gives medians of five, and fails if a copy is missed
or the time grows over 1.5 times as fast as the number of pictures.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import ImageOps

from impasto.dataset.folders.duplicates import find_duplicates
from impasto.dataset.media.appearance import examine
from impasto.dataset.media.pictures import read_picture
from impasto.dataset.synthetic import paint_sunsets

ALLOWED_GROWTH = 1.5
ROUNDS = 5


def make_likenesses(count: int) -> list[bytes]:
    """Of every ten, the last is a copy of the first."""
    likenesses = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = paint_sunsets(Path(scratch), count, ((192, 128),))
        for number, path in enumerate(paths):
            if number % 10 == 9:
                copy = ImageOps.mirror(read_picture(paths[number - 9])).resize((144, 96))
                copy.save(path, "JPEG", quality=70)
            likenesses.append(examine(path)[1].likeness)
    return likenesses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=int, nargs="?", default=1_000)
    parser.add_argument("large", type=int, nargs="?", default=10_000)
    counts = parser.parse_args()
    likenesses = make_likenesses(counts.large)
    seconds, missed = {}, 0
    print("| Pictures | Wall (s) | CPU (s) | Copies found | Others paired |\n|---|---|---|---|---|")
    for count in (counts.small, counts.large):
        walls, cpus = [], []
        for _ in range(ROUNDS):
            wall, cpu = time.perf_counter(), time.process_time()
            groups = find_duplicates(likenesses[:count])
            walls.append(time.perf_counter() - wall)
            cpus.append(time.process_time() - cpu)
        seconds[count] = median(cpus)
        found = sum(each % 10 == 9 and each - 9 in group for group in groups for each in group)
        others = sum(len(group) - 1 for group in groups) - found
        missed += count // 10 - found
        times = f"{median(walls):.2f} | {seconds[count]:.2f}"
        print(f"| {count:,} | {times} | {found:,} of {count // 10:,} | {others:,} |")
    growth = seconds[counts.large] / seconds[counts.small]
    print(f"\n{growth:.1f} times the CPU time.")
    if missed or growth > ALLOWED_GROWTH * counts.large / counts.small:
        sys.exit("Copies were missed." if missed else "That is too far from linear.")


if __name__ == "__main__":
    main()
