"""The models that can write sentences here, and the best of them for a card."""

from dataclasses import dataclass, replace
from pathlib import Path

from impasto.captioning import fetch, vision_language
from impasto.captioning.encoders import encoders_on_disk, open_encoder
from impasto.captioning.fitting import FAITHFUL, fits
from impasto.captioning.models import Size, known_encoders, known_models, read_config
from impasto.captioning.request import Library
from impasto.planning.hardware import MARGIN_GIB, Hardware
from impasto.runs.phrases import size as in_words
from impasto.settings.values import is_hub_id
from impasto_backends.activation import plan_activation
from impasto_backends.host import Host
from impasto_installers.engines import Engine


@dataclass(frozen=True)
class Offer:
    # What `CaptionRequest.model` takes.
    name: str
    title: str
    library: Library = "transformers"
    is_small: bool = False
    # 0 if it is on this computer, or of an unknown size.
    download_mib: int = 0
    size: Size | None = None

    @property
    def download(self) -> str:
        return in_words(self.download_mib * 2**20) if self.download_mib else ""


def offers(base_model: str | None) -> list[Offer]:
    """List the known models, the one that runs anywhere first, and then the encoders on disk."""
    encoders = (_encoder(family, path) for family, path in encoders_on_disk(base_model).items())
    return [*map(_known, known_models("prose")), *encoders]


def best_offer(among: list[Offer], vram_gib: float) -> Offer:
    """Choose the largest model on disk that fits in 8 bits or more, else the best download."""
    fitting = [
        (offer, offer.size.block_weights)
        for offer in among
        if offer.size and set(fits(offer.size, "bf16", vram_gib, 0)) & set(FAITHFUL)
    ]
    on_disk = [each for each in fitting if not each[0].download_mib]
    if on_disk:
        return max(on_disk, key=lambda each: each[1])[0]
    return fitting[0][0] if fitting else among[0]


def usable_vram_gib(engine: Engine) -> float:
    """Estimate what a model may take of the engine's card. The CPU has none."""
    host = Host()
    total = Hardware(host, plan_activation(host, engine.backend, engine.gpu).gpu).total_vram_gib()
    return total - MARGIN_GIB if total else 0


def offer_named(name: str, library: Library | None) -> Offer:
    """Describe the user's own choice. Whatever is wrong with it is left to the job to find."""
    if name in known_models("prose"):
        return _known(name, library)
    path = Path(name).expanduser().absolute()
    if path.exists() and (encoder := open_encoder(path)):
        return _encoder(encoder.spec.name, path)
    title, folder = path.name, path.parent if path.is_file() else path
    if not path.exists() and is_hub_id(name) and not name.endswith(".onnx"):
        folder = fetch.fetch_config(name)
    has_config = (folder / "config.json").is_file()
    if has_config and read_config(folder).get("model_type") in vision_language.LARGE_TYPES:
        return Offer(name, title)
    return Offer(name, title, library or "onnxruntime", is_small=True)


def _known(name: str, library: Library | None = None) -> Offer:
    model = known_models("prose")[name]
    offer = Offer(name, model.title, is_small=model.size is None, size=model.size)
    if offer.is_small and library != "transformers":
        offer, is_here = replace(offer, library="onnxruntime"), fetch.is_downloaded(model)
    else:
        is_here = vision_language.is_downloaded(model.hub_id)
    return offer if is_here else replace(offer, download_mib=model.download_mib)


def _encoder(family: str, path: Path) -> Offer:
    known = known_encoders()[family]
    return Offer(str(path), known.title, size=known.size)
