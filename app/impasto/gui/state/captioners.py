"""What the captions dialog offers on this machine, and the choice that it remembers."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impasto.captioning.choosing import Offer, offer_named, offers
from impasto.captioning.destination import Destination
from impasto.captioning.instructions import Form, form_for
from impasto.captioning.job import plan_job
from impasto.captioning.request import CaptionRequest
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from impasto_system.store import Store


@dataclass(frozen=True)
class Captioners:
    # None if the Train page names no model that can be opened.
    base_model: str | None
    form: Form | None
    offers: list[Offer]
    best: Offer
    # Why a better model is not the default, if the card is the reason.
    cpu_because: str | None

    @classmethod
    def find(cls, base_model: str | None) -> "Captioners":
        """Look at the card and at the models on disk, which is too slow for the window's thread."""
        try:
            form = form_for(base_model)
        except ImpastoError:  # The Train page reports that.
            base_model = form = None
        found = offers(base_model)
        try:
            plan = plan_job(CaptionRequest(folder=Path(), base_model=base_model))
        except ImpastoError:  # The job reports that, with what to do.
            return cls(base_model, form, found, found[0], None)
        return cls(base_model, form, found, plan.offer or found[0], plan.cpu_because)

    def offer(self, name: str | None) -> Offer:
        if name is None:
            return self.best
        known = next((offer for offer in self.offers if offer.name == name), None)
        return known or offer_named(name, None)


def remember_choice(request: CaptionRequest) -> None:
    """Keep the model and the server for the next launch, but neither the key nor the consent."""
    with contextlib.suppress(ImpastoError):
        _store().write({"model": request.model, "server": request.server})


def remembered_choice() -> CaptionRequest:
    def parse(stored: dict[str, Any]) -> CaptionRequest:
        server = Destination.of(stored["server"], None).url if stored["server"] else None
        return CaptionRequest(folder=Path(), model=stored["model"], server=server)

    with contextlib.suppress(ImpastoError, OSError):
        if request := _store().read(parse):
            return request
    return CaptionRequest(folder=Path())


def _store() -> Store:
    return Store(data_folder() / "captioning" / "choice.json")
