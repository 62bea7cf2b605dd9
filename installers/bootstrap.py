"""The script behind start.sh and start.bat. It must parse on old Pythons, to say they are old."""

import sys
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
OLDEST_PYTHON = (3, 11)


def main() -> int:
    if sys.version_info < OLDEST_PYTHON:
        found = ".".join(map(str, sys.version_info[:3]))
        sys.stderr.write("Error: Impasto needs Python 3.11 or later, and this is " + found + ".\n")
        sys.stderr.write("Unset IMPASTO_PYTHON, or set it to a newer Python.\n")
        return 1
    sys.path[:0] = [str(ROOT / "backends"), str(ROOT / "installers")]
    from impasto_installers import launcher

    if sys.argv[1:] == ["--can-start"]:
        return 0 if launcher.can_start(ROOT) else 1
    return launcher.launch(ROOT, sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
