"""The building blocks of the schema: types that read values as people type them, and tables."""

import re
import sys
import unicodedata
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from impasto_system.paths import can_be_path

T = TypeVar("T")
# File names can have 255 bytes. This leaves room for "-step-000000-high_noise.safetensors".
_NAME_BYTES = 220
_NOT_IN_NAMES = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]')


def _typed_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d*,\d+([eE][-+]?\d+)?\s*", value):
        return value.replace(",", ".")
    return value


def _typed_whole_number(value: object) -> object:
    # "1.000" is a thousand in much of the world, and would be read as one.
    if isinstance(value, bool) or (isinstance(value, str) and re.search(r"[.,]", value)):
        raise ValueError("should be a whole number, with no separators")
    return value


def _not_huge(value: int) -> int:
    if abs(value) >= 2**64:
        raise ValueError("should be a smaller number")
    return value


def _path_text(value: Any) -> Any:
    if isinstance(value, str) and any(unicodedata.category(c) == "Cc" for c in value):
        raise ValueError(
            "holds a control character, as when a Windows path is put in double quotes; "
            "use single quotes or forward slashes"
        )
    if value == "":
        raise ValueError("should not be empty")
    if isinstance(value, str) and not can_be_path(value):
        raise ValueError("should be a path of ordinary length, with no ~name but a user's in front")
    return value


def _file_name(value: str) -> str:
    if not value.strip(". ") or _NOT_IN_NAMES.search(value):
        raise ValueError('should be a file name, without any of < > : " / \\ | ? *')
    if len(value.encode()) > _NAME_BYTES:
        raise ValueError("should be shorter, to fit into a file's name")
    if _is_a_device(value):
        raise ValueError("should not be a name that Windows keeps for a device")
    return value


def as_file_name(text: str) -> str:
    """Return the nearest name that `FileName` accepts, or "" if there is none."""
    name = _NOT_IN_NAMES.sub("_", text).strip(". ")
    name = f"_{name}" if _is_a_device(name) else name
    return name[:200].encode()[:_NAME_BYTES].decode(errors="ignore").rstrip(". ")


def _is_a_device(name: str) -> bool:
    devices = r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)"
    return sys.platform == "win32" and bool(re.match(devices, name, re.IGNORECASE))


def _pattern(value: str) -> str:
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"should be a regular expression, but has a fault: {error}") from None
    return value


def is_hub_id(text: str) -> bool:
    """Tell whether text looks like a Hugging Face id. models/cat.safetensors never does."""
    is_file = text.lower().endswith((".safetensors", ".sft", ".ckpt", ".gguf"))
    return not is_file and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII))


def is_hub_file(text: str) -> bool:
    """Tell whether text has the form OWNER/REPOSITORY/FILE.safetensors."""
    repository, _, name = text.rpartition("/")
    return is_hub_id(repository) and name.endswith(".safetensors")


def has_commas_in_numbers(listed: str) -> bool:
    """Tell whether a list has commas both between and within its numbers, as `1,500, 2,000` has."""
    return bool(re.search(r"\d,\d", listed) and re.search(r"\d\s*,\s+-?\d|\d\s*;", listed))


def as_list(value: Any) -> Any:
    """Wrap a single value in a list."""
    return value if isinstance(value, list | tuple | None) else [value]


Number = Annotated[float, BeforeValidator(_typed_number)]
Whole = Annotated[int, BeforeValidator(_typed_whole_number), AfterValidator(_not_huge)]
PATH_CHECK = BeforeValidator(_path_text)
PathText = Annotated[str, PATH_CHECK]
FilePath = Annotated[Path, PATH_CHECK]
FileName = Annotated[str, AfterValidator(_file_name)]
Listed = Annotated[tuple[T, ...], BeforeValidator(as_list)]
Pattern = Annotated[str, AfterValidator(_pattern)]


def setting(default: Any, label: str, explanation: str, aliases: str = "", **limits: Any) -> Any:
    """Declare a setting. Search also finds it by `aliases`. `limits` are pydantic's, as `ge=1`."""
    return _declare(default, label, explanation, {"aliases": aliases}, limits)


def fixed(default: Any, label: str, explanation: str, aliases: str = "", **limits: Any) -> Any:
    """Declare a setting that cannot change when a run is resumed."""
    return _declare(default, label, explanation, {"aliases": aliases, "fixed": True}, limits)


def run_state(default: Any, label: str, explanation: str, **limits: Any) -> Any:
    """Declare a value that Impasto notes in a run's config, and does not offer to users."""
    return _declare(default, label, explanation, {"run_state": True}, limits)


def _declare(
    default: Any, label: str, explanation: str, marks: dict[str, Any], limits: dict[str, Any]
) -> Any:
    return Field(default, title=label, description=explanation, json_schema_extra=marks, **limits)


class Table(BaseModel):
    """A TOML table of settings. Where the default is None, "auto" stands for it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _auto_means_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        optional = {name for name, field in cls.model_fields.items() if field.default is None}
        return {k: None if v == "auto" and k in optional else v for k, v in values.items()}


def split_list(text: str) -> list[str]:
    """Split at commas and spaces, also at those of a Chinese or Japanese keyboard."""
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    return re.findall(r"[^,;\s\N{IDEOGRAPHIC COMMA}]+", plain)
