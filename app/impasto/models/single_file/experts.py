"""Finds the files of a model's experts, and narrows a model to the one that is trained."""

import re
from dataclasses import replace
from pathlib import Path

from impasto.models.folder import ModelFolder
from impasto.models.layouts import Network
from impasto.models.names import model_name, named_part
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import FamilySpec
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings

_NAME_BOTH = "Name the high-noise file as the model, and the low-noise file as model.low_noise."


def with_expert(model: ModelFolder, expert: str | None) -> ModelFolder:
    """Makes that expert the model's only denoiser. With None, the model keeps them all."""
    if expert is None:
        return model
    components = model.spec.components
    if expert not in components.experts:
        raise BadSetting("model.expert", f"{model.spec.title} has no experts.", "Leave it out.")
    name = components.experts[expert]
    alone = components.model_copy(update={"denoiser": name, "experts": {expert: name}})
    return replace(model, spec=model.spec.model_copy(update={"components": alone}))


def denoisers(
    spec: FamilySpec, path: Path, network: Network, settings: ModelSettings
) -> dict[str, Network]:
    """Returns the network of each denoiser that is trained, given the one in the named file."""
    experts = spec.components.experts
    if not experts:
        return {spec.components.denoiser: network}
    words = {title: title.partition("_")[0] for title in experts}
    pattern = _any_of(list(words.values()))
    if settings.low_noise:
        low = Path(settings.low_noise).expanduser().absolute()
        files = dict(zip(experts, (path, low), strict=True))
        for title, file in files.items():
            _check_name(file, words[title], pattern, "model.low_noise", _NAME_BOTH)
    elif settings.expert:
        remedy = "Name the other expert's file, or change model.expert."
        _check_name(path, words[settings.expert], pattern, "model.expert", remedy)
        return {experts[settings.expert]: network}
    else:
        files = {title: _sibling(path, pattern, word) for title, word in words.items()}
    found = {
        experts[title]: each
        for title, file in files.items()
        if file.is_file()
        and (each := contents_of(file).denoiser)
        and replace(each, files=network.files, prefix=network.prefix) == network
    }
    if len({each.files[0].resolve() for each in found.values()}) < len(experts):
        said = _words_in(model_name(path), pattern)
        own = " or ".join(title for title in experts if not said or words[title] in said)
        raise BadSetting(
            "model.low_noise",
            f"{path} is one expert of {spec.title}, and the other was not found.",
            f"{_NAME_BOTH} To train this one alone, set model.expert to {own}. "
            "If it is a whole model, say which with model.variant.",
        )
    return {
        name: found[name] for title, name in experts.items() if settings.expert in (None, title)
    }


def _check_name(file: Path, word: str, pattern: str, key: str, remedy: str) -> None:
    said = _words_in(model_name(file), pattern)
    if said and word not in said:
        raise BadSetting(
            key,
            f"{file} is given as the {word}-noise expert, but its name says {said.pop()}.",
            f"{remedy} If the name misleads, rename the file.",
        )


def _words_in(name: str, pattern: str) -> set[str]:
    return {each.lower() for each in re.findall(pattern, name)}


def _sibling(path: Path, pattern: str, word: str) -> Path:
    """Returns the file whose name has `word` in place of its own, whatever its punctuation."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    def in_same_case(match: re.Match[str]) -> str:
        return word.upper() if match[0].isupper() else word.title() if match[0].istitle() else word

    named = named_part(path)
    other = named.parent / re.sub(pattern, in_same_case, named.name)
    if not other.exists():
        alike = [each for each in named.parent.iterdir() if plain(each.name) == plain(other.name)]
        other = alike[0] if len(alike) == 1 else other
    return other / path.relative_to(named)


def _any_of(words: list[str]) -> str:
    """Matches each word, but not inside another, such as `flow`, `highres` or `LowVRAM`."""
    forms = (f"(?<![a-zA-Z]){w}|{w.title()}|(?<![A-Z]){w.upper()}" for w in words)
    return rf"(?:{'|'.join(forms)})(?=noise|v\d|[^a-z]|$)(?!(?i:[-_ ]?(?:vram|res\b|res_)))"
