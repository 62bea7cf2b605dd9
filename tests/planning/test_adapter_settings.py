"""The adapter's settings that are refused, and what the others cost in a plan."""

from dataclasses import replace

import pytest

from impasto.planning.applicability import unused_settings
from impasto.planning.footprint import training_gib
from impasto.planning.forecast import describe_workload
from impasto.planning.plan import Plan
from impasto.planning.resolve import resolve_recipe
from impasto.settings.overrides import BadSetting, parse_assignments

PLAIN = {"precision": "bf16", "attention": "flash", "recompute": 0, "graph": False}


def recipe(model, *assignments):
    return resolve_recipe(parse_assignments([f"model.source={model}", *assignments]))


@pytest.mark.parametrize(
    ("model", "others", "assignment", "words"),
    [
        ("flux1-dev", [], "adapter.conv_rank=8", "does not apply to FLUX.1"),
        ("ddpm-cifar10", [], "adapter.extra_layers=modulation", "does not apply"),
        ("sdxl", [], "adapter.conv_alpha=4", "adapter.conv_rank"),
        ("sdxl", [], "adapter.text_loraplus_ratio=4", "train.text_learning_rate"),
        ("sdxl", ["train.method=full"], "adapter.max_norm=1", "unless train.method"),
        ("sdxl", ["train.method=loha"], "adapter.dropout=0.1", "unless train.method is lora"),
        ("sdxl", ["train.method=lokr"], "adapter.loraplus_ratio=4", "unless train.method is lora"),
        ("sdxl", ["train.optimizer=prodigy"], "adapter.loraplus_ratio=4", "finds one rate"),
        ("sdxl", ["train.optimizer=schedule_free"], "adapter.max_norm=1", "is an average"),
    ],
)
def test_what_cannot_apply_is_hidden_and_refused(model, others, assignment, words):
    (spec, settings), key = recipe(model, *others), assignment.partition("=")[0]
    assert key in unused_settings(settings, spec)
    with pytest.raises(BadSetting, match=words) as refusal:
        recipe(model, *others, assignment)
    assert refusal.value.key == key


@pytest.mark.parametrize(
    ("assignments", "words"),
    [
        (["adapter.extra_layers=modulation"], "cannot add modulation layers"),
        (["adapter.layers=attention", "adapter.conv_rank=4"], "leaves out every convolution"),
        (["adapter.exclude=time", "adapter.extra_layers=time embedding"], "leaves out every time"),
        (["adapter.block_rates=resnets=2"], "'resnets' in adapter.block_rates matches none"),
        (["adapter.block_rates=block=0"], "leaves no layer"),
        *(
            ([f"adapter.block_rates={entry}"], "a regex and a factor from 0 to 100")
            for entry in ("up_blocks", "=2", "(=2", "up=-1", "up=nan", "up=fast", "[0-9]=1e9")
        ),
    ],
)
def test_a_choice_of_layers_that_cannot_be_met_is_refused(assignments, words):
    with pytest.raises(BadSetting, match=words) as refusal:
        recipe("sdxl", *assignments)
    assert assignments[-1].startswith(refusal.value.key)


@pytest.mark.parametrize("assignment", ["adapter.include=attn", "train.text_learning_rate=1e-6"])
def test_a_fine_tune_of_some_layers_or_of_text_encoders_needs_one_gpu(assignment):
    recipe("sdxl", "train.method=full", assignment)
    with pytest.raises(BadSetting, match="on several GPUs trains the whole denoiser"):
        recipe("sdxl", "train.method=full", assignment, "device.gpus=0,1")


def test_the_plan_counts_a_fine_tunes_text_encoders_with_their_optimizer():
    full, plan = ("sdxl", "train.method=full", "train.optimizer=adamw"), Plan(**PLAIN)
    alone, both = (
        training_gib(describe_workload(*recipe(*full, f"train.text_learning_rate={rate}")), plan)
        for rate in (0, 1e-6)
    )
    assert both - alone == pytest.approx(818e6 * (2 + 8) / 2**30, abs=0.3)


def test_the_plan_counts_further_layers_and_the_copy_that_the_max_norm_makes():
    plain = describe_workload(*recipe("flux1-dev"))
    more = describe_workload(
        *recipe("flux1-dev", "adapter.extra_layers=modulation", "adapter.max_norm=1")
    )
    # 38 layers of 3072 by 6 x 3072, and 38 of 3072 by 3 x 3072.
    added = plain.rank * 38 * (7 + 4) * 3072 / 1e6
    assert more.adapter_weights - plain.adapter_weights == pytest.approx(added, rel=0.01)
    plan = Plan(**PLAIN)
    assert training_gib(more, plan) - training_gib(replace(more, has_extra_layers=False), plan) > 1
    assert (plain.scratch_bytes, more.scratch_bytes) == (0, 4)
