"""PyInstaller runs this in build.py's folder, where `site` has the packages and `wheel` ours."""

import importlib.metadata
import json
import py_compile
from fnmatch import fnmatch
from pathlib import Path

from packaging.version import Version
from PyInstaller.utils.win32 import versioninfo

HERE, SITE = Path(SPECPATH), Path("site").absolute()
WHEEL = next(Path("wheel").absolute().glob("*.whl"))
VERSION = Version(importlib.metadata.version("impasto"))
ROOT = HERE.parents[1]
# What Help shows, each file with its folder in the bundle.
MANUAL = [
    (file, str(file.parent.relative_to(ROOT)))
    for pattern in ("README.md", "docs/*.md", "docs/screenshots/*.png")
    for file in ROOT.glob(pattern)
]

# These run only in an engine's environment, which gets them from the wheel.
ENGINE_ONLY = ["impasto.engine", "av", "onnx", "onnxruntime", "safetensors.torch", "torch"]
# Libraries import these only for features that Impasto does not use.
UNUSED = """
    uv PyInstaller setuptools pip fsspec pygments sqlite3 unittest doctest pdb pydoc
    pydoc_data xmlrpc numpy.f2py numpy.testing pydantic.v1 pydantic.mypy huggingface_hub.cli
    huggingface_hub.inference._client huggingface_hub.inference._generated
    huggingface_hub.inference._mcp huggingface_hub.inference._providers
    requests urllib3 charset_normalizer
""".split()
# 4 MB, and needed only for a file of over 50 GB: models/hub/resumable.py fetches the weights.
UNUSED += ["hf_xet"]
LEFT_OUT = [
    # Part of Windows 10, which ignores a program's own copies.
    "api-ms-win-*.dll",
    "ucrtbase.dll",
    # For Tcl's own clock and demos.
    "_tcl_data/tzdata/*",
    "_tcl_data/msgs/*",
    "_tk_data/images/*",
    # For linking against tkdnd.
    "*.lib",
    "*.py",
    "*.pyc",
    "*.DS_Store",
    # Chosen below.
    "*.dist-info/*",
]


def modules_of(package):
    """List all of a package's modules, since commands and importers are found by name."""
    files = (file.relative_to(SITE).with_suffix("") for file in (SITE / package).rglob("*.py"))
    names = (".".join(file.parts).removesuffix(".__init__") for file in files)
    return [name for name in names if not name.startswith(("impasto.engine", "impasto.__main__"))]


def version_resource(name):
    numbers = (*VERSION.release, 0, 0, 0)[:4]
    texts = {
        "ProductName": "Impasto",
        "FileDescription": "Impasto",
        "OriginalFilename": f"{name}.exe",
        "FileVersion": str(VERSION),
        "ProductVersion": str(VERSION),
        "LegalCopyright": "Apache-2.0 licence",
    }
    table = versioninfo.StringTable(
        "040904B0", [versioninfo.StringStruct(*t) for t in texts.items()]
    )
    english = versioninfo.VarStruct("Translation", [0x409, 1200])
    return versioninfo.VSVersionInfo(
        versioninfo.FixedFileInfo(filevers=numbers, prodvers=numbers),
        [versioninfo.StringFileInfo([table]), versioninfo.VarFileInfo([english])],
    )


def metadata_files(bundled):
    """Yield the metadata by which libraries find each other, and Impasto its backends."""
    for distribution in importlib.metadata.distributions(path=[str(SITE)]):
        if any(SITE / file in bundled for file in distribution.files if file.suffix == ".py"):
            for file in distribution.files:
                if file.parent.suffix == ".dist-info" and file.name in (
                    "METADATA",
                    "entry_points.txt",
                ):
                    yield str(Path(file)), str(SITE / file), "DATA"


def compiled(source):
    """Compile a module of `site`, and return its entry as a file of the bundle."""
    name = source.relative_to(SITE)
    target = Path(workpath, "compiled", name).with_suffix(".pyc")
    py_compile.compile(source, target, str(name), doraise=True)
    return str(name.with_suffix(".pyc")), str(target), "DATA"


def kept(entries):
    return [e for e in entries if not any(fnmatch(e[0], pattern) for pattern in LEFT_OUT)]


found = Analysis(
    [HERE / "entry.py"],
    hiddenimports=modules_of("impasto"),
    excludes=ENGINE_ONLY + UNUSED,
    binaries=[(next(SITE.glob("*/uv.exe")), ".")],
    datas=[(SITE / "impasto_resources", "impasto_resources"), (WHEEL, "wheel"), *MANUAL],
)
# numpy loads its DLLs from their own folder, yet is given a second copy at the top.
nested = {Path(name).name for name, _, _ in found.binaries if name.startswith("numpy.libs")}
binaries = [entry for entry in kept(found.binaries) if entry[0] not in nested]
datas = [*kept(found.datas), *metadata_files({Path(source) for _, source, _ in found.pure})]
# Each program holds its own copy of the archive, so packages go beside them, where both read them.
packaged = {entry for entry in found.pure if Path(entry[1]).is_relative_to(SITE)}
archive = PYZ([entry for entry in found.pure if entry not in packaged])
modules = [compiled(source) for source in sorted({Path(source) for _, source, _ in packaged})]
programs = [
    EXE(
        archive,
        found.scripts,
        exclude_binaries=True,
        name=name,
        console=console,
        icon=str(SITE / "impasto_resources/icon.ico"),
        version=version_resource(name),
        manifest=str(HERE / "impasto.manifest"),
        upx=False,
    )
    for name, console in (("Impasto", False), ("impasto-cli", True))
]
COLLECT(*programs, binaries, datas, modules, name="Impasto", upx=False)

# Where everything came from, for the list of licences. A namespace package has no file.
ours = (HERE / "entry.py", WHEEL, Path(workpath, "base_library.zip"), *dict(MANUAL))
entries = (*found.scripts, *found.pure, *binaries, *datas)
sources = [source for _, source, _ in entries if source != "-" and Path(source) not in ours]
Path("sources.json").write_text(json.dumps(sources))
