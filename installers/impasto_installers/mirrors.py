"""The user's package sources. uv reads none of pip's settings, so they are translated for it."""

import configparser
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

from impasto_system.documents import load_toml

# The variables that each pip setting becomes, unless the user has set them already.
_SAME_MEANING = {
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTPS_PROXY", "HTTP_PROXY"),
}
_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL")
_UV_INDEX_KEYS = ("index", "index-url", "extra-index-url")
# configparser takes minutes over a very long run of spaces.
_LONGEST_LINE = 4096


@dataclass(frozen=True)
class Mirrors:
    # Settings go to uv as variables: a URL may hold a password, and command lines are public.
    variables: dict[str, str]
    wheel_folders: tuple[Path, ...]
    no_index: bool
    offline: bool = False

    @classmethod
    def only(cls, folder: Path) -> Self:
        """Use this folder and nothing else, whatever the user's settings name."""
        variables = {"UV_FIND_LINKS": folder.as_uri(), "UV_NO_CONFIG": "1", "UV_OFFLINE": "1"}
        return cls(variables, (folder,), no_index=True, offline=True)

    def with_variables(self, **variables: str) -> Self:
        return replace(self, variables=self.variables | variables)

    def preferring(self, index: str) -> Self:
        """Prefer `index` for every package that it has, and use the usual indexes for the rest."""
        return self.with_variables(UV_INDEX=index, UV_INDEX_STRATEGY="first-index")


def read_mirrors(environ: Mapping[str, str] = os.environ) -> Mirrors:
    """Merge pip's and uv's settings. Where they conflict, uv's win."""
    pip, uv = _pip_settings(environ), _uv_settings(environ)
    wanted = {name: pip.get(key, "") for key, names in _SAME_MEANING.items() for name in names}
    wanted["UV_INSECURE_HOST"] = " ".join(pip.get("trusted-host", "").split())
    wanted["UV_HTTP_TIMEOUT"] = (pip.get("timeout") or pip.get("default-timeout", "")).split(".")[0]
    if not (any(map(environ.get, _UV_INDEX_VARIABLES)) or any(map(uv.get, _UV_INDEX_KEYS))):
        wanted["UV_DEFAULT_INDEX"] = pip.get("index-url", "")
        extra = [url for url in pip.get("extra-index-url", "").split() if _exists(url)]
        wanted["UV_INDEX"] = " ".join(extra)
        # pip takes the best version on any index; uv would stop at the first that has the name.
        wanted["UV_INDEX_STRATEGY"] = "unsafe-best-match" if extra else ""
    if sys.platform != "linux" or Path("/etc/ssl/certs").is_dir():
        # Use the system's certificates as pip does, so that a company's proxy is trusted.
        wanted["UV_SYSTEM_CERTS"] = "true"
    already_set = {name.upper() for name, value in environ.items() if value}
    variables = {name: value for name, value in wanted.items() if value and name not in already_set}

    links = environ.get("UV_FIND_LINKS", "").split(",")
    if isinstance(own := uv.get("find-links"), list):
        links += [link for link in own if isinstance(link, str)]
    links = [link for link in links + _split_links(pip.get("find-links", "")) if _exists(link)]
    folders = [folder for link in links if (folder := _local_path(link))]
    if links:
        addresses = (path.as_uri() if (path := _local_path(link)) else link for link in links)
        variables["UV_FIND_LINKS"] = ",".join(dict.fromkeys(addresses))
    no_index = pip.get("no-index", "").lower() in ("1", "true", "yes", "on") or uv.get("no-index")
    return Mirrors(variables, tuple(dict.fromkeys(folders)), bool(no_index))


def _split_links(value: str) -> list[str]:
    """Split at any space, as pip does, but keep a line that is one existing folder whole."""
    lines = [line.strip() for line in value.splitlines()]
    whole = [line for line in lines if _exists(line) and _local_path(line)]
    return [link for line in lines for link in ([line] if line in whole else line.split())]


def _local_path(link: str) -> Path | None:
    if link.startswith("file:"):
        return Path(url2pathname(urlsplit(link).path)).absolute()
    return None if re.match(r"\w+://", link) else Path(link).expanduser().absolute()


def _exists(link: str) -> bool:
    """Return whether a link is usable. uv fails on a missing folder, which pip ignores."""
    try:
        path = _local_path(link)
    except (ValueError, OSError, RuntimeError):  # A broken address, or ~name of no user.
        return False
    is_there = path is None or os.path.exists(path)  # noqa: PTH110 - never raises
    return bool(link) and "\0" not in link and is_there


def _pip_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Read pip's files and variables directly, since a bundle has no pip to ask."""
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_files(environ):
        parser.read_dict(_read_pip_file(file))
    sections = filter(parser.has_section, ("global", "install"))
    pairs = [pair for name in sections for pair in parser.items(name)]
    own = [name for name in environ if name.startswith("PIP_")]
    pairs += [(name.removeprefix("PIP_"), environ[name]) for name in own]
    return {key.lower().replace("_", "-"): value.strip() for key, value in pairs if value}


def _read_pip_file(file: Path) -> Mapping[str, Mapping[str, str]]:
    """Return a file's sections. One that pip could not use either counts as empty."""
    parser = configparser.RawConfigParser(strict=False)
    try:
        content = file.read_bytes()
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("mbcs" if sys.platform == "win32" else "latin-1")
        parser.read_string("\n".join(line[:_LONGEST_LINE] for line in text.splitlines()))
    except (OSError, ValueError, configparser.Error):
        return {}
    return {} if "\0" in text else parser


def _pip_files(environ: Mapping[str, str]) -> list[Path]:
    """List pip's configuration files in its own order: later ones win."""
    chosen = environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    system, user = _config_folders(environ)
    shared = [folder / "pip" / name for folder in system]
    own = [Path.home() / ("pip" if sys.platform == "win32" else ".pip") / name, user / "pip" / name]
    if sys.platform == "darwin":
        shared.append(Path("/Library/Application Support/pip", name))
        own.append(Path.home() / "Library/Application Support/pip" / name)
    elif sys.platform != "win32":
        shared.append(Path("/etc", name))
    site = Path(sys.prefix, name)
    if chosen and Path(chosen).exists():
        return [*shared, site, Path(chosen)]
    return [*shared, *own, site]


def _uv_settings(environ: Mapping[str, str]) -> dict[str, Any]:
    system, user = _config_folders(environ)
    files = [folder / "uv" / "uv.toml" for folder in (Path("/etc"), *system, user)]
    if chosen := environ.get("UV_CONFIG_FILE"):
        files = [Path(chosen)]
    elif environ.get("UV_NO_CONFIG"):
        files = []
    settings: dict[str, Any] = {}
    for file in files:
        try:
            table = load_toml(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError):
            continue  # uv itself says what is wrong with it.
        settings |= table | (table["pip"] if isinstance(table.get("pip"), dict) else {})
    return settings


def _config_folders(environ: Mapping[str, str]) -> tuple[list[Path], Path]:
    """Return the system's configuration folders, and the user's."""
    if sys.platform == "win32":
        user = environ.get("APPDATA") or Path.home() / "AppData" / "Roaming"
        return [Path(environ.get("PROGRAMDATA", r"C:\ProgramData"))], Path(user)
    system = (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [Path(folder) for folder in system], Path(user)
