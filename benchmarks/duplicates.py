"""Times the search for duplicates among 1,000 and among 10,000 pictures.

Usage: python benchmarks/duplicates.py [SMALL LARGE]
The pictures are sunsets of one style, which are far harder to tell apart than photos. One in ten
is a smaller, mirrored JPEG copy of another. Gives medians of five, and fails if a copy is missed
or the time grows over 1.5 times as fast as the number of pictures.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

from PIL import ImageOps

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import print_header, print_row, small_and_large, timed
from impasto.dataset.folders.duplicates import find_duplicates
from impasto.dataset.media.appearance import examine
from impasto.dataset.media.pictures import read_picture
from impasto.dataset.synthetic import paint_sunsets

ALLOWED_GROWTH = 1.5
ROUNDS = 5


def make_signatures(count: int) -> list[bytes]:
    """Return thumbnail signatures. Of every ten pictures, the last is a copy of the first."""
    signatures = []
    with tempfile.TemporaryDirectory() as scratch:
        paths = paint_sunsets(Path(scratch), count, ((192, 128),))
        for number, path in enumerate(paths):
            if number % 10 == 9:
                copy = ImageOps.mirror(read_picture(paths[number - 9])).resize((144, 96))
                copy.save(path, "JPEG", quality=70)
            signatures.append(examine(path)[1].thumbnail_signature)
    return signatures


def main() -> None:
    small, large = small_and_large(__doc__)
    signatures, seconds, missed = make_signatures(large), {}, 0
    print_header("Pictures", "Wall (s)", "CPU (s)", "Copies found", "Others paired")
    for count in (small, large):
        rounds = [timed(find_duplicates, signatures[:count]) for _ in range(ROUNDS)]
        walls, cpus, (groups, *_) = zip(*rounds, strict=True)
        seconds[count] = median(cpus)
        found = sum(each % 10 == 9 and each - 9 in group for group in groups for each in group)
        others = sum(len(group) - 1 for group in groups) - found
        missed += count // 10 - found
        print_row(f"{count:,}", median(walls), median(cpus), f"{found} of {count // 10}", others)
    growth = seconds[large] / seconds[small]
    print(f"\n{growth:.1f} times the CPU time.")
    if missed or growth > ALLOWED_GROWTH * large / small:
        sys.exit("Copies were missed." if missed else "That is too far from linear.")


if __name__ == "__main__":
    main()
