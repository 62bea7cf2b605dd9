#!/bin/sh
# For a machine with no Python that can start Impasto: fetches uv into the folder $1, lets it find
# or fetch a Python, and prints that Python's path.
tools=$1
found=$(python3 --version 2>&1) || found="no Python"
echo "Impasto needs Python 3.11 or later, with pip. Found: $found. Fetching what is missing..." >&2

fail() {
    echo "Error: $1" >&2
    echo "Check the connection, or install Python 3.11 or later with pip, then start again." >&2
    exit 1
}

download() {
    if command -v curl >/dev/null; then
        curl -fsSL --connect-timeout 15 -o "$2" "$1"
    else
        wget -q --tries 2 --timeout 15 -O "$2" "$1"
    fi
}

uv=$(command -v uv) || uv=$tools/uv
if [ ! -x "$uv" ]; then
    case $(uname -s) in Darwin) system=apple-darwin ;; *) system=unknown-linux-gnu ;; esac
    name=uv-$(uname -m | sed s/arm64/aarch64/)-$system
    url=${UV_INSTALLER_GITHUB_BASE_URL:-https://github.com}/astral-sh/uv/releases/latest/download
    aside=$tools/download-$$
    trap 'rm -rf "$aside"' EXIT
    mkdir -p "$aside" || fail "Could not write to $tools."
    download "$url/$name.tar.gz" "$aside/uv.tar.gz" || fail "Could not download $url/$name.tar.gz."
    tar -xzf "$aside/uv.tar.gz" -C "$aside" "$name/uv" || fail "The download of uv is damaged."
    mv "$aside/$name/uv" "$uv" || fail "Could not write to $tools."
fi

find_python() { "$uv" python find --no-project --system '>=3.11' 2>/dev/null; }
find_python && exit
UV_PYTHON_INSTALL_BIN=0 "$uv" python install 3.12 >&2 || fail "Could not download Python."
find_python || fail "The Python that was downloaded does not run."
