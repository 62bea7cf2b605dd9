"""Imports another trainer's config, and shows what the result would train."""

import json
import re
from collections import Counter

import tomlkit

from impasto.adapters.layer_names import expand_patterns
from impasto.adapters.targets import chosen_layers, extra_patterns
from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.training_set import build_training_set
from impasto.importers.import_config import import_config
from impasto.planning.resolve import resolve_recipe
from impasto.settings.config_file import read_config
from impasto.settings.form import SettingsForm
from impasto.settings.overrides import build_settings, merge
from impasto.settings.presets import write_preset

FLUX = "black-forest-labs/FLUX.1-dev"
SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
SD15 = "runwayml/stable-diffusion-v1-5"


class Run:
    """An imported config, as it is read back from the file that the import writes."""

    def __init__(self, file, document):
        file.write_text(tomlkit.dumps(document) if file.suffix == ".toml" else json.dumps(document))
        self.imported = import_config(file)
        self.said = " ".join(self.imported.differences)
        write_preset(ours := file.with_name("ours.toml"), self.imported.overrides)
        layer = merge(read_config(ours), {"model": {"source": self.imported.like}})
        self.spec, self.settings = resolve_recipe(layer)
        in_window = build_settings(SettingsForm.of(layer).overrides())
        assert in_window.data.folders == self.settings.data.folders

    @property
    def examples(self):
        return build_training_set(self.settings, 16).train

    @property
    def captions(self):
        return {each.file.stem: set(each.captions) for each in self.examples}

    def seen(self, epoch=0):
        order = BatchSampler(self.examples, 1, seed=0)
        places = range(epoch * order.batches_per_epoch, (epoch + 1) * order.batches_per_epoch)
        return Counter(order.batch(place)[0].example.file.stem for place in places)

    def layers(self, form=r".*"):
        adapter = self.settings.adapter
        patterns = (*self.spec.adapted_layers, *extra_patterns(self.spec, adapter))
        chosen = chosen_layers(expand_patterns(patterns, self.spec), adapter)
        return {re.search(form, layer)[0] for layer in chosen}
