"""All that a job has encoded: its captions, its pictures and its samples' prompts."""

from collections.abc import Sequence

import torch

from impasto.dataset.examples.training_set import TrainingSet, small_copy
from impasto.engine.device.policy import DTYPES
from impasto.engine.encoding.cache import Peers
from impasto.engine.encoding.conditioning import source_of_samples
from impasto.engine.encoding.latents import Latents
from impasto.engine.encoding.texts import Prompt, Texts, Tokens, prompts_of
from impasto.engine.families.base import Family
from impasto.planning.plan import Plan
from impasto_system.progress import Reporter


class Inputs:
    def __init__(
        self, family: Family, plan: Plan, device: torch.device, triggers: Sequence[str]
    ) -> None:
        self.family, self.plan, self.dtype = family, plan, DTYPES[plan.precision]
        # The picture that samples start from.
        self.source = source_of_samples(family)
        trains_text = family.settings.train.trains_text
        self.texts = Tokens(family, plan, triggers) if trains_text else Texts(family, device, plan)
        self.latents = Latents(family, device, plan)

    def encode(
        self,
        prompts: Sequence[str],
        data: TrainingSet | None,
        reporter: Reporter,
        peers: Peers | None = None,
    ) -> None:
        """Fill the cache, for drawing `prompts` and for training on `data`: text, then pictures."""
        trained = data.train if data else ()
        examples = [*trained, *data.validation] if data and data.held_out else trained
        self.texts.warn_of_truncation(examples, reporter)
        captions = prompts_of(self.family, examples, empty_too=False)
        self.texts.prepare([*captions, *(Prompt(p, self.source) for p in prompts)], reporter, peers)
        copies = [small_copy(each, self.family.settings.data.small_resolution) for each in trained]
        views = [(example, False) for example in (*examples, *copies)]
        views += [(example, True) for example in (*trained, *copies) if example.flip]
        views += [(less, mirrored) for each, mirrored in views if (less := each.less_side)]
        # Those with no file are drawn once the denoiser has loaded.
        views = [(example, mirrored) for example, mirrored in views if example.seed is None]
        if views or self.source:
            self.latents.prepare(views, [self.source] if self.source else [], reporter, peers)
