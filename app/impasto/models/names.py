"""Reads what a model's name says of it, where its header and configs cannot tell."""

import re
from pathlib import Path

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.)")
# What diffusers calls the weights of every model, and the folders that it keeps them in.
_ANONYMOUS_FILE = re.compile(r"(diffusion_pytorch_)?model([.-].*)?")
_COMPONENT_FOLDER = re.compile(r"unet|transformer(_2)?")
FILE_ENDINGS = (".safetensors", ".sft", ".gguf")
# A file's ending, and a GGUF type such as Q8_0, Q4_K_M or UD-IQ3_XXS.
_FILE_FORMAT = re.compile(
    rf"({'|'.join(map(re.escape, FILE_ENDINGS))})$"
    r"|(?<![a-z])(ud-)?i?q\d(_?(k(_?(xl|[sml]))?|[01]|x{0,2}s|m|nl))?(?![a-z\d])",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# How Wan 2.2's two experts and their adapters are named: high_noise, HIGH, catLowNoise. It is not
# a part of another word, such as `flow`, `highres`, `LOWER` or `LowVRAM`.
NOISE_LEVEL = re.compile(
    r"(?:(?<![a-zA-Z])(?:high|low)|High|Low|(?<![A-Z])(?:HIGH|LOW))"
    r"(?=noise|v\d|[^a-z]|$)(?!ER|(?i:[-_ ]?(?:vram|res\b|res_)))"
)

# These patterns match the output of `words`. First, words for a file's format or version.
_TECHNICAL = (
    r"(?:\d+|v|fp|bf|e|m|fn|nvfp|mixed|scaled|pruned|full|kv|kj|aio|comfy|ui|diffusers|single"
    r"|int|mxfp|f (?:16|32)|gguf|convrot|conv rot|rowwise|tensorwise"
    r"|xl|sd|sdxl|flux|unet|vae|baked|bakedvae|dpm|dpmsde|sde|by|version|edition)\b"
)
_MODEL = r"(?:xl|sd|sdxl|pony|illustrious|image|krea|flux|chroma|hd|large|medium|wan|edit|\d|\d b)"
# These are also ordinary words (`turbo_car`), so they count only in the contexts below.
# ZIT is short for Z-Image Turbo.
_AMBIGUOUS = r"(?:turbo|lightning|hyper|rapid|zit)(?! (?:real|detail|photo))"
_DISTILLED = re.compile(
    "|".join(
        (
            rf"{_MODEL} ?{_AMBIGUOUS}\b",
            rf"\b{_AMBIGUOUS}(?:$| ?{_TECHNICAL})",
            r"(?:schnell|distill|distilled)\b",
            r"\b(?:lcm|tcd|dmd|turbo ?vision)(?:xl)?\b",
            r"\b(?:light ?x 2 v|caus ?vid|acc ?vid|fast ?wan|self ?forcing)\b",
            r"\bwan.*fusioni? ?x\b",
            r"\bchroma.*\bflash\b",
            r"\b[12468] steps?\b(?! \d)",
        )
    )
)
_UNDONE = re.compile(
    r"\b(?:de|un|non|not?) ?(?:turbo|distill|lightning|schnell)|\b(?:open|libre) ?flux\b"
)
# Black Forest Labs gives the distilled klein the plain name, and adds `base` to the other.
_PLAIN_KLEIN = re.compile(rf"^(?!.*base).*klein (?:{_TECHNICAL} )*[49] b(?: {_TECHNICAL})*$")


def named_part(path: Path) -> Path:
    """Return the path that carries the model's name: a parent folder, if the file's is generic."""
    if not _ANONYMOUS_FILE.fullmatch(path.name) or path.is_dir():
        return path
    if _COMPONENT_FOLDER.fullmatch(path.parent.name):
        return path.parent.parent
    # `model.safetensors` may be in any folder. Only diffusers' file name implies a model folder.
    return path.parent if path.name.startswith("diffusion") else path


def model_name(path: Path) -> str:
    """Return a model's own name. In the Hugging Face cache, that is its repository's."""
    path = named_part(path)
    if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
        return path.parent.parent.name.rpartition("--")[2]
    return SHARD.sub("", path.name)


def words(name: str) -> str:
    """Split a name at punctuation, capitals and digits: `fooXL_v2.sft` gives `foo xl v 2`."""
    return " ".join(_WORD.findall(_FILE_FORMAT.sub(" ", name))).lower()


def in_case_of(example: str, word: str) -> str:
    """Write a lower-case word as `example` is written: `low` becomes `LOW` beside `HIGH`."""
    return word.upper() if example.isupper() else word.title() if example.istitle() else word


def says_distilled(name: str) -> bool:
    return bool(_DISTILLED.search(words(name))) and not says_de_distilled(name)


def says_de_distilled(name: str) -> bool:
    return bool(_UNDONE.search(words(name)))


def is_plain_klein(name: str) -> bool:
    return bool(_PLAIN_KLEIN.search(words(name)))
