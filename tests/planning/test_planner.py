import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from impasto.models.specs import family_specs
from impasto.planning import footprint
from impasto.planning.plan import Mode
from impasto.planning.planner import DeviceBudget, DoesNotFit, choose_plan
from impasto.settings.overrides import BadSetting, build_settings, parse_assignments
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from tests.support.workloads import work_for


class Notices(list):
    notice = list.append


def plan_for(work, vram, *assignments, ram=64, backend="cuda", notices=None, **found):
    policy = get_backend(backend).policy(Host(), None)
    card = DeviceBudget(policy=policy, vram_gib=vram, ram_gib=ram, **found)
    asked = build_settings(parse_assignments(assignments))
    return choose_plan(work, asked, card, Notices() if notices is None else notices)


def test_less_memory_is_met_by_recomputing_and_by_streaming_what_compute_hides():
    plans = [plan_for(work_for("sdxl"), vram) for vram in (24, 9, 4)]
    plans.append(plan_for(work_for("sdxl"), 9, "memory.overlap=false"))
    assert (plans[0].recompute, plans[0].stream) == (0, 0)
    assert (plans[1].recompute, 0 < plans[1].stream < plans[2].stream) == (0, True)
    assert (0 < plans[3].recompute < 1, plans[3].stream) == (True, 0)
    assert {plan.weights for plan in plans} == {"full"}


def test_four_bits_are_the_last_resort_and_are_announced():
    assert plan_for(work_for("flux1"), 7, ram=20).weights == "int8"
    assert plan_for(work_for("flux1"), 7, ram=20).stream_text
    plan = plan_for(work_for("flux1"), 11, ram=4, notices=(notices := Notices()))
    assert plan.weights == "nf4"
    assert "nothing more exact fits" in notices[0]


def test_a_quantized_file_is_planned_at_its_size_and_rounded_again_only_to_fit():
    def work(itemsize):
        packed = footprint.Packed(1, itemsize, text_weights=4700, text_megabytes=4700 * itemsize)
        return work_for("flux1", quantization="GGUF", packed=packed)

    plan = plan_for(work(18 / 32), 11, ram=4, products=("int8", "fp8"))
    assert (plan.weights, plan.stream) == ("full", 0)
    assert not plan_for(work(18 / 32), 7, ram=20).stream_text
    assert plan_for(work_for("flux1"), 22, products=("int8",)).products
    assert plan_for(work(1), 22, products=("int8",)).weights == "full"
    assert plan_for(work(1), 7, ram=13).weights == "int6"
    assert plan_for(work(1), 22, "memory.products=true", products=("int8",)).products


def test_six_bits_come_before_four():
    assert plan_for(work_for("flux1"), 7, ram=13).weights == "int6"


def test_measured_cosines_choose_the_mode():
    both, forward = Mode("int8", True), Mode("int8", True, exact_backward=True)

    def chosen(cosines, work=None):
        found = {"products": ("int8", "fp8"), "cosines": cosines}
        return plan_for(work or work_for("flux1"), 15, "memory.stream=0.2", **found)

    assert (chosen({}).mode, chosen({}).cosine) == (both, None)
    assert chosen({both: 0.99}).cosine == 0.99
    assert chosen({both: 0.4, forward: 0.99}).mode == forward
    # fp8 rounds more than int8, so it is not tried in its place.
    assert not chosen({both: 0.9, forward: 0.9}).products
    assert chosen({both: 0.4}, work_for("flux1", weights_so_far=both)).mode == both


def test_a_released_run_keeps_its_unrotated_products_and_gets_none_unasked():
    def chosen(so_far):
        work = work_for("flux1", weights_so_far=so_far)
        return plan_for(work, 15, "train.revision=2", products=("int8",))

    kept = chosen(Mode.of({"weights": "int8", "products": True}))
    assert (kept.mode, kept.rotate) == (Mode("int8", True), False)
    assert not chosen(None).products


def test_the_cpu_ignores_block_swap_with_a_notice():
    notices = Notices()
    assert not plan_for(
        work_for("sd15"), 99, "memory.stream=1", backend="cpu", notices=notices
    ).stream
    assert notices == ["memory.stream = 1 does not work here, and is ignored."]


def test_only_a_long_run_is_compiled():
    assert [plan_for(work_for("sdxl", batches=n), 24).compile for n in (20, 5000)] == [False, True]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(list(family_specs())), st.floats(1, 90), st.floats(4, 64), st.integers(1, 8))
def test_a_chosen_plan_always_fits(family, vram, ram, batch_size):
    work = work_for(family, batch_size=batch_size)
    try:
        plan = plan_for(work, vram, ram=ram)
    except DoesNotFit:
        with pytest.raises(DoesNotFit):
            plan_for(work, vram / 2, ram=ram)
    else:
        assert footprint.vram_gib(work, plan) <= vram
        assert not plan.stream or footprint.ram_gib(work, plan) <= ram


def test_what_is_said_to_fit_does():
    work = work_for("flux1", batch_size=4)
    with pytest.raises(DoesNotFit, match=r"batch_size = 1.*resolution = 640"):
        plan_for(work, 6, "memory.offload=false")
    assert plan_for(replace(work, batch_size=1), 6, "memory.offload=false")
    assert plan_for(replace(work, pixels=640**2), 6, "memory.offload=false")
    assert plan_for(work, 6).offload


def test_a_refusal_says_which_memory_is_short():
    work = work_for("flux1")
    with pytest.raises(DoesNotFit, match=r"GiB of RAM, and 9.0 GiB are free"):
        plan_for(work, 5, ram=9)
    with pytest.raises(DoesNotFit, match=r"of the card, and the run may use 1.0.*card that has 4"):
        plan_for(work, 1)
    with pytest.raises(DoesNotFit, match="left to Impasto"):
        plan_for(work, 12, "memory.stream=0", "memory.weights=full")


def test_a_clip_that_is_too_long_is_told_how_many_frames_fit():
    work = work_for("wan/t2v-14b", pixels=1280 * 720, frames=21)
    with pytest.raises(DoesNotFit, match=r"data.frames = \d+") as refusal:
        plan_for(work, 12)
    frames = int(re.search(r"frames = (\d+)", str(refusal.value))[1])
    assert plan_for(replace(work, frames=frames // 4 + 1), 12)


def test_a_full_fine_tune_is_never_quantized_nor_in_fp16():
    work = work_for("flux1", is_full=True, state_bytes=0)
    plan = plan_for(work, 6, backend="zluda")
    assert (plan.weights, plan.stream > 0.9) == ("full", True)
    assert plan.precision != "fp16"
    with pytest.raises(DoesNotFit, match="optimizer = adafactor"):
        plan_for(replace(work, state_bytes=8), 24)


@pytest.mark.parametrize("family", ["z-image", "anima"])
def test_a_model_that_overflows_in_fp16_gets_it_only_when_asked(family):
    policy = replace(get_backend("cuda").policy(Host(), None), dtypes=("fp16", "fp32"))
    card, work = DeviceBudget(policy=policy, vram_gib=24, ram_gib=64), work_for(family)
    asked = [build_settings({"train": {"precision": each}}) for each in (None, "fp16")]
    assert [choose_plan(work, each, card).precision for each in asked] == ["fp32", "fp16"]


def test_every_choice_can_be_pinned():
    pins = {"weights": "fp8", "products": True, "stream": 0.3, "recompute": 0.1, "compile": False}
    pins |= {"attention": "math", "overlap": False}
    texts = [f"memory.{key}={value}" for key, value in pins.items()]
    plan = plan_for(work_for("flux1"), 80, *texts, products=("fp8",))
    assert {key: getattr(plan, key) for key in pins} == pins
    assert not plan.graph


def test_options_that_the_device_lacks_are_replaced_with_a_notice():
    asked = ["memory.graph=true", "memory.attention=cudnn", "memory.compile=true"]
    asked += ["memory.products=true"]
    plan = plan_for(work_for("sd15"), 16, *asked, backend="zluda", notices=(notices := Notices()))
    assert (plan.graph, plan.attention, plan.compile, plan.products) == (
        False,
        "math",
        False,
        False,
    )
    assert {notice.split()[0] for notice in notices} == {text.split("=")[0] for text in asked}


def test_products_need_eight_bit_weights():
    with pytest.raises(BadSetting):
        plan_for(work_for("flux1"), 80, "memory.products=true", "memory.weights=nf4")


def test_the_command_needs_no_card_and_no_network(impasto, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def ask(vram):
        arguments = ["--model", "flux1-dev", "--vram", vram, "--ram", 32, "--json"]
        return json.loads(impasto("plan", *arguments).stdout)

    roomy, tight = ask(12), ask(3)
    assert (roomy["fits"], tight["fits"]) == (True, False)
    assert (roomy["vram_gib"] <= 11, roomy["ram_gib"] <= 32, tight["vram_gib"] > 2) == (1, 1, 1)
    assert roomy["plan"]["stream"] > 0


def test_the_command_plans_for_cards_that_are_in_another_machine(impasto):
    arguments = ["plan", "--model", "sdxl", "--gpus", "14,15", "--ram", 64, "--json"]
    assert json.loads(impasto(*arguments, "--vram", 24).stdout)["fits"]
    assert "There is no GPU 14" in impasto(*arguments, status=2).stderr
