"""Lowers a LoRA's rank, and measures what that loses."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from impasto.adapters.loaded import LoadedAdapter
from impasto.adapters.low_rank import as_matrix, svd_of_product
from impasto.models.tensors import Array, Arrays
from impasto.settings.overrides import BadSetting
from impasto_system.progress import Reporter

# In `benchmarks/shrinking.py`, the likeness has fallen by 0.05 at about 0.89. The rest is a margin.
SAFE_SHARE = 0.92
_HIGHEST_RANK = 1024


@dataclass(frozen=True)
class Loss:
    """What a rank keeps of a change to the weights, as shares of the sum of its squares."""

    kept: float
    # The layer that loses the most, and the share of its own change that it keeps.
    worst_layer: str
    worst_kept: float
    likeness_at_risk: bool
    # The lowest rank that is not at risk, if that is known.
    safe_rank: int | None

    @classmethod
    def of(cls, spectra: Mapping[str, Array], wholes: Mapping[str, float], rank: int) -> "Loss":
        """`spectra` has the energy of each rank of the layers, and `wholes` of all that changed."""
        by_rank = np.zeros(max(map(len, spectra.values())))
        for energies in spectra.values():
            by_rank[: len(energies)] += energies
        lost = sum(wholes.values()) - by_rank.cumsum()
        shares = (1 - lost / (sum(wholes.values()) or 1)).clip(0, 1)
        held = {layer: float(energies[:rank].sum()) for layer, energies in spectra.items()}
        worst = max(held, key=lambda layer: wholes[layer] - held[layer])
        kept, safe = float(shares[:rank][-1]), np.flatnonzero(shares >= SAFE_SHARE)
        return cls(
            kept=kept,
            worst_layer=worst,
            worst_kept=min(1, held[worst] / wholes[worst]) if wholes[worst] else 1,
            likeness_at_risk=kept < SAFE_SHARE,
            safe_rank=int(safe[0]) + 1 if len(safe) else None,
        )

    @property
    def warning(self) -> str | None:
        if not self.likeness_at_risk:
            return None
        remedy = f", or use rank {self.safe_rank} or more" if self.safe_rank else ""
        return f"The likeness may not be kept. Compare its pictures with the original's{remedy}."


def percent(share: float) -> str:
    """Round down, so that a loss is never shown as 100 %."""
    return f"{int(1000 * share + 1e-2) / 10:g} %"


def require_rank(rank: int) -> None:
    if not 1 <= rank <= _HIGHEST_RANK:
        raise _bad_rank(str(rank))


def typed_rank(text: str) -> int:
    try:
        rank = int(text)
    except ValueError:
        raise _bad_rank(repr(text)) from None
    require_rank(rank)
    return rank


def _bad_rank(shown: str) -> BadSetting:
    advice = f"Use a whole number from 1 to {_HIGHEST_RANK}."
    return BadSetting("rank", f"The rank cannot be {shown}.", advice)


def shrunk(adapter: LoadedAdapter, rank: int, reporter: Reporter) -> tuple[LoadedAdapter, Loss]:
    """Replace each layer by the nearest one of at most that rank."""
    adapter.require_lora("shrunk")
    layers: dict[str, Arrays] = {}
    spectra, groups = {}, _groups(adapter)
    for done, names in enumerate(groups):
        reporter.progress("Shrinking", done, len(groups))
        ups = [as_matrix(adapter.layers[name]["up"]) for name in names]
        down = adapter.layers[names[0]]["down"]
        svd = svd_of_product(np.concatenate(ups), as_matrix(down))
        spectra[names[0]], small = svd.energies, svd.factors(rank, down.shape[1:])
        own_ups = np.split(small["up"], np.cumsum([len(up) for up in ups])[:-1])
        layers |= {name: small | {"up": up} for name, up in zip(names, own_ups, strict=True)}
    loss = Loss.of(spectra, {name: float(each.sum()) for name, each in spectra.items()}, rank)
    if loss.likeness_at_risk and (loss.safe_rank or 0) >= adapter.rank:
        loss = replace(loss, safe_rank=None)
    rank = max(len(factors["down"]) for factors in layers.values())
    told = f"Shrunk from rank {adapter.rank} to {rank}, keeping {percent(loss.kept)} of its change."
    history = (*adapter.history, told)
    return replace(adapter, layers=layers, rank=rank, alpha=float(rank), history=history), loss


def _groups(adapter: LoadedAdapter) -> list[list[str]]:
    """Keep together the parts of a layer that is written as one, or its rank would triple."""
    groups: dict[object, list[str]] = defaultdict(list)
    for name, factors in adapter.layers.items():
        groups[id(factors["down"]) if adapter.spec.export.fuses else name].append(name)
    return list(groups.values())
