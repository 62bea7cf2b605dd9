#!/bin/sh
# Sets up what is missing, then runs `impasto ARGS`. `./start.sh test` runs the tests.
root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd) || exit 1
bootstrap=$root/installers/bootstrap.py

[ -n "$IMPASTO_PYTHON" ] && exec "$IMPASTO_PYTHON" -I "$bootstrap" "$@"
for python in "$root/.venv/bin/python" python3 python3.12 python3.13 python3.11 python3.14; do
    "$python" -I "$bootstrap" --can-start 2>/dev/null && exec "$python" -I "$bootstrap" "$@"
done
python=$(sh "$root/installers/fetch-python.sh" "$root/.venv-tools") || exit 1
exec "$python" -I "$bootstrap" "$@"
