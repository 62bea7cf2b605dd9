"""Which build of torch an environment has, read from its files: importing it takes seconds."""

import re
from dataclasses import dataclass
from pathlib import Path

from impasto_backends.base import TorchKind


@dataclass(frozen=True)
class TorchBuild:
    version: str
    kind: TorchKind

    def drives(self, kind: TorchKind) -> bool:
        """Every build runs on the CPU."""
        return kind in (self.kind, "cpu")


def read_torch_build(site_packages: Path) -> TorchBuild | None:
    try:
        text = (site_packages / "torch" / "version.py").read_text("utf-8", "replace")
    except OSError:
        return None
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"](.+)['"]""", text, re.MULTILINE))
    if "__version__" not in values:
        return None
    version = values["__version__"]
    if "hip" in values:
        return TorchBuild(version, "rocm")
    if "xpu" in values or version.endswith("+xpu"):
        return TorchBuild(version, "xpu")
    return TorchBuild(version, "cuda" if "cuda" in values else "cpu")
