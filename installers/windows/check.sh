#!/usr/bin/env bash
# Builds the Windows release under Wine, and uses it from installing to uninstalling.
# --quick leaves out set-up and training. The release goes in dist/, screenshots in build/.
set -euo pipefail
cd "$(dirname "$0")/../.."

options=(-n0 -x -v --durations=5 tests/windows/release_check.py)
case $* in
"") ;;
--quick) options+=(-m "not slow") ;;
*)
    echo "Usage: $0 [--quick]" >&2
    exit 2
    ;;
esac

for tool in wine makensis x86_64-w64-mingw32-gcc micromamba Xvfb xdotool; do
    if ! command -v "$tool" >/dev/null; then
        echo "The check needs $tool. See docs/contributing.md." >&2
        exit 1
    fi
done

# An active environment that has the tests' tools will do. Otherwise start.sh makes one.
if [[ -x ${VIRTUAL_ENV:-/nowhere}/bin/pytest ]]; then
    exec "$VIRTUAL_ENV/bin/pytest" "${options[@]}"
fi
exec ./start.sh test "${options[@]}"
