"""Keeps the gradient cosines that trials have measured, for one model on one card."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from impasto.machine.probe_cache import ProbeCache, Result
from impasto.models.folder import ModelFolder
from impasto.planning.faithfulness import ROUNDING_ERROR
from impasto.planning.plan import Mode
from impasto.settings.schema import Settings


@dataclass(frozen=True)
class CosineCache:
    cache: ProbeCache
    key: str

    @classmethod
    def of(cls, cache: ProbeCache, model: ModelFolder, settings: Settings) -> "CosineCache":
        name, train = model.spec.components.denoiser, settings.train
        # Not the files' digests: a new model is still being hashed when it is planned for.
        found = ((file.name, file.stat()) for file in model.weight_files(name))
        files = [(own_name, stat.st_size, stat.st_mtime_ns) for own_name, stat in found]
        # A gradient that passes through fewer blocks gathers fewer errors.
        choice = {"layers", "include", "exclude", "block_rates", "extra_layers", "conv_rank"}
        layers = settings.adapter.model_dump(mode="json", include=choice)
        trained = train.method, layers, train.trains_text, train.precision, train.revision
        key = model.spec.full_name, model.config(name), files, trained
        return cls(cache, json.dumps(key, sort_keys=True))

    def read(self) -> dict[Mode, float]:
        results = {mode: self.cache.get(self._key_of(mode)) for mode in ROUNDING_ERROR}
        return {mode: float(result.detail) for mode, result in results.items() if result}

    def keep(self, cosines: Mapping[Mode, float]) -> None:
        for mode, cosine in cosines.items():
            self.cache.put(self._key_of(mode), Result("passed", str(cosine)))

    def _key_of(self, mode: Mode) -> tuple[str, str, Mode]:
        return "gradient cosine", self.key, mode
