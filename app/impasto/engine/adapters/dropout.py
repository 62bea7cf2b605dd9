"""Adapter dropout, as kohya has it. Its masks are a function of a batch's seed.

So a recomputed block sees the masks of its first pass, and no mask is kept for the backward pass.
"""

from typing import NamedTuple

from torch import Tensor

from impasto.engine.random_bits import WORD, random_words
from impasto.settings.adapter import AdapterSettings

# The name of a training batch's seeds among its inputs. Batches without them drop nothing.
DROPOUT_SEED = "dropout_seed"


class Draws:
    """One batch's draws, for `layers` layers whose masks are at most `width` wide."""

    def __init__(self, seed: Tensor, settings: AdapterSettings, layers: int, width: int) -> None:
        self.settings = settings
        self._row_key, by_layer, by_column = random_words(seed, 3)
        self.gates = _is_kept(random_words(by_layer, layers), settings.module_dropout)
        # Odd numbers, for the masks of units and of ranks.
        self.columns = (random_words(by_column, 2 * layers * width) | 1).view(2, layers, width)
        self._rows: dict[int, Tensor] = {}

    def kept(self, rows: int, columns: Tensor, share: float) -> Tensor:
        """Draw a mask with that share of False, by hashing each row's word with each column's."""
        if rows not in self._rows:
            # In 31 bits, so that the products fit in int64.
            self._rows[rows] = random_words(self._row_key, rows)[:, None] >> 1
        return _is_kept((self._rows[rows] * columns).bitwise_and_(WORD), share)


class LayerDropout(NamedTuple):
    """One layer's masks in one batch."""

    draws: Draws
    layer: int

    @property
    def gate(self) -> Tensor:
        """False if the whole layer is dropped."""
        return self.draws.gates[self.layer]

    def on_hidden(self, hidden: Tensor) -> Tensor:
        """Drop from a LoRA's `batch, ..., rank` activations, and scale up what is kept."""
        draws, (batch, *places, rank) = self.draws, hidden.shape
        units, ranks = draws.settings.dropout, draws.settings.rank_dropout
        for_units, for_ranks = draws.columns[:, self.layer, :rank]
        kept = self.gate
        if ranks:
            kept = kept & draws.kept(batch, for_ranks, ranks).view(batch, *[1] * len(places), rank)
        if units:
            kept = kept & draws.kept(hidden.numel() // rank, for_units, units).view(hidden.shape)
        return (hidden * kept).div_((1 - units) * (1 - ranks))

    def on_outputs(self, change: Tensor) -> Tensor:
        """Drop from a LoHa's or LoKr's change: whole output channels, unscaled, as LyCORIS does."""
        kept = self.gate
        if share := self.draws.settings.rank_dropout:
            key = self.draws.columns[1, self.layer, :1]
            kept = kept & self.draws.kept(change.shape[-1], key, share).flatten()
        return change * kept


def _is_kept(words: Tensor, share: float) -> Tensor:
    return words >= round(share * WORD)
