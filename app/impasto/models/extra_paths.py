"""ComfyUI's extra_model_paths.yaml, by which it shares models with other programs."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from impasto.settings.config_file import load_yaml, read_text
from impasto_system.errors import Refused

_NAME = "extra_model_paths.yaml"
# Its names for the kinds of folder. The others hold adapters, upscalers and the like.
_MODELS = ("checkpoints", "diffusion_models", "unet", "diffusers")
_PARTS = ("vae", "text_encoders", "clip", "clip_vision")


@dataclass(frozen=True)
class ExtraPaths:
    models: list[Path] = field(default_factory=list)
    parts: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def folders(self) -> list[Path]:
        return [*self.models, *self.parts]


def read_extra_paths(installation: Path) -> ExtraPaths:
    """A damaged file is a problem to mention. It must not hide the other models."""
    file, found = installation / _NAME, ExtraPaths()
    if not os.path.isfile(file):  # noqa: PTH113 (it never raises)
        return found
    try:
        for section in filter(None, (load_yaml(read_text(file)) or {}).values()):
            written = os.path.expanduser(section.get("base_path") or "")  # noqa: PTH111 (likewise)
            base = installation / os.path.expandvars(written)
            for kinds, folders in ((_MODELS, found.models), (_PARTS, found.parts)):
                lines = (line for kind in kinds for line in (section.get(kind) or "").splitlines())
                folders += [base / line.strip() for line in lines if line.strip()]
    except (Refused, AttributeError, TypeError, ValueError):
        found.problems.append(f"{file} cannot be read. Mend it, or add its folders one by one.")
    if found.folders and not any(map(os.path.isdir, found.folders)):
        found.problems.append(f"No folder that {file} names is there now: {found.folders[0]}")
    return found
