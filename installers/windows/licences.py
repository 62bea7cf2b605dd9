"""Lists the licences of what is really in the bundle, and refuses what is under the GPL."""

import importlib.metadata
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

_GPL = re.compile(r"(?<!L)GPL|(?<!Lesser )(?<!Library )General Public", re.IGNORECASE)
_LICENCE_FILE = re.compile(r"licen[cs]e|copying|notice", re.IGNORECASE)
# Wheels labelled BSD have shipped these GPL libraries, so binaries are searched for their strings.
_GPL_CODE = {
    b"x264 - core": "x264",
    b"H.265/HEVC codec - Copyright": "x265",
    b"--enable-gpl": "a GPL build of FFmpeg",
    b"imagequant_version": "libimagequant",
}
_HISTORY = "The GPL is named only in the history of Python's licence."
# A component whose licence files name the GPL must be explained here, or the build fails.
_NOTES = {
    "customtkinter": "It carries the Roboto font, which is under Apache-2.0.",
    "liblzma": "The GPL covers scripts of XZ Utils, which are not included.",
    "ml-dtypes": "It holds parts of Eigen, under MPL-2.0, which names the GPL only as an option.",
    "numpy": "Its OpenBLAS holds GCC's runtime, under the GCC Runtime Library Exception.",
    "pi-heif": (
        "It uses libheif and libde265, which only decode, under LGPL-3.0. Each is a DLL in "
        "_internal that you may replace with a build of your own. Their sources are at "
        "https://github.com/strukturag/libheif and https://github.com/strukturag/libde265, and "
        "pi-heif's source release names their versions. libgcc and libstdc++ are under the "
        "GCC Runtime Library Exception, and libwinpthread is under MIT and BSD terms."
    ),
    "pillow": (
        "FreeType is used under the FreeType Licence, not the GPL. libimagequant and the "
        "scripts of XZ Utils are not included."
    ),
    "pyinstaller": "Its bootloader is under the GPL with an exception that allows any use.",
    "python": _HISTORY,
    "typing-extensions": _HISTORY,
}
# The licences of the wheels whose own licence field is missing or misleading.
_CORRECTED = {
    "customtkinter": "MIT",
    "pi-heif": "BSD-3-Clause AND LGPL-3.0-or-later",
    "pyinstaller": "GPL-2.0-or-later WITH Bootloader-exception",
    "tkinterdnd2": "MIT AND TCL",
    "tokenizers": "Apache-2.0",
}


class BadLicence(Exception):
    pass


@dataclass
class Component:
    name: str
    version: str
    licence: str
    texts: list[str]
    files: set[str]
    # The libraries that are compiled into it, with their licences, if its wheel lists them.
    parts: dict[str, str] = field(default_factory=dict)


def path_key(path: str | Path) -> str:
    """Return a key that is the same for a file, whether this system or Wine names it."""
    return "/".join(PureWindowsPath(path).parts[1:]).lower()


def wheels_in(site: Path) -> Iterator[Component]:
    for wheel in importlib.metadata.distributions(path=[str(site)]):
        metadata, files = wheel.metadata, [site / file for file in wheel.files or []]
        name = re.sub(r"[_.]", "-", wheel.name.lower())
        classes = [c for c in metadata.get_all("Classifier", []) if c.startswith("License")]
        declared = [*metadata.get_all("License-Expression", []), *metadata.get_all("License", [])]
        declared = [text for text in declared if "\n" not in text]
        declared += [" AND ".join(each.split(" :: ")[-1] for each in classes)]
        own = [file for file in files if file.relative_to(site).parts[0].endswith(".dist-info")]
        yield Component(
            name,
            wheel.version,
            _CORRECTED.get(name, declared[0]),
            [read_text(f) for f in own if _LICENCE_FILE.search(f.relative_to(site).as_posix())],
            set(map(path_key, files)),
            dict(part for file in own if file.parent.name == "sboms" for part in _parts(file)),
        )


def conda_packages_in(prefix: Path) -> Iterator[Component]:
    for record in prefix.glob("conda-meta/*.json"):
        metadata = json.loads(record.read_bytes())
        files = [prefix / file for file in metadata["files"]]
        texts = sorted(Path(metadata["extracted_package_dir"], "info/licenses").rglob("*"))
        texts += [file for file in files if "/share/licenses/" in file.as_posix()]
        plain = [t for t in texts if t.is_file() and t.suffix.lower() not in (".docx", ".rtf")]
        name, version, licence = metadata["name"], metadata["version"], metadata["license"]
        yield Component(name, version, licence, [*map(read_text, plain)], {*map(path_key, files)})


def read_text(file: Path) -> str:
    content = file.read_bytes()
    encoding = "utf-16" if content.startswith(b"\xff\xfe") else "utf-8-sig"
    return "\n".join(content.decode(encoding, "replace").splitlines()).strip("\n")


def _parts(bill_of_materials: Path) -> Iterator[tuple[str, str]]:
    for part in json.loads(bill_of_materials.read_bytes()).get("components", []):
        if part.get("scope", "required") == "required":
            terms = (
                each.get("expression") or each["license"].get("id") or each["license"]["name"]
                for each in part.get("licenses", [])
            )
            yield f"{part['name']} {part.get('version', '')}".strip(), " AND ".join(terms)


def owners_of(sources: Iterable[str], components: Iterable[Component]) -> list[Component]:
    """List the components that the bundled files came from. Refuse a file with no owner."""
    unclaimed = set(map(path_key, sources))
    owners = [each for each in components if each.files & unclaimed]
    if strays := unclaimed.difference(*(each.files for each in owners)):
        raise BadLicence(f"No package owns these bundled files: {', '.join(sorted(strays))}.")
    return sorted(owners, key=lambda each: each.name)


def demands_gpl(expression: str) -> bool:
    """Tell whether an SPDX expression, or a licence's plain name, leaves only the GPL."""
    while group := re.search(r"\(([^()]*)\)", expression):
        verdict = "GPL" if demands_gpl(group[1]) else "free"
        expression = expression.replace(group[0], verdict)
    return all(
        any(_GPL.search(term) and " WITH " not in term for term in choice.split(" AND "))
        for choice in expression.split(" OR ")
    )


def check_terms(component: Component) -> None:
    name = component.name
    for what, licence in {name: component.licence, **component.parts}.items():
        if demands_gpl(licence):
            within = "" if what == name else f", in {name},"
            raise BadLicence(f"{what}{within} is under {licence}. Leave it out of the bundle.")
    if not component.licence or not component.texts:
        raise BadLicence(f"{name} has no licence, or not its text. Look it up, and add it.")
    if name not in _NOTES and any(map(_GPL.search, component.texts)):
        raise BadLicence(f"{name}'s licence files name the GPL. Read them, and add a note.")


def check_code(files: Iterable[Path]) -> None:
    for file in files:
        content = file.read_bytes()
        for mark, library in _GPL_CODE.items():
            if mark in content:
                raise BadLicence(f"{file.name} holds {library}, which is under the GPL.")


def notices(components: list[Component]) -> str:
    lines = ["Impasto includes these works of others. Their terms follow the list.", ""]
    lines += [f"{each.name:22} {each.version:14} {each.licence}" for each in components]
    for each in components:
        lines += ["", "=" * 79, f"{each.name} {each.version}", "=" * 79, ""]
        lines += [_NOTES[each.name], ""] if each.name in _NOTES else []
        lines += [f"\n\n{'-' * 79}\n\n".join(each.texts)]
        if each.parts:
            lines += ["", "Its makers list these as built into it:"]
            lines += [f"  {part}: {licence}" for part, licence in sorted(each.parts.items())]
    return "\n".join(lines) + "\n"
