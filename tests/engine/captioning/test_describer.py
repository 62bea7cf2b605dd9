"""Tiny random models of each class, against transformers' own loading and decoding."""

import functools
import shutil
import threading
from dataclasses import replace

import pytest
import skimage.data
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from impasto.captioning.describing import Question, require_sight
from impasto.captioning.fitting import Fit
from impasto.captioning.models import known_encoders
from impasto.captioning.vision_language import find_vision_language_model
from impasto.engine.captioning import describer as describing
from impasto.engine.captioning import loading
from impasto.engine.captioning.describer import TransformersDescriber
from impasto.engine.captioning.loading import load, size_of
from impasto.engine.captioning.prompts import Prompts
from impasto.engine.device.policy import apply_policy
from impasto.engine.loading.loader import load as load_component
from impasto.engine.loading.loader import meta_model
from impasto.models.folder import ModelFolder
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto.planning.planner import DeviceBudget
from impasto_backends.host import Host
from impasto_backends.registry import get_backend
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import SILENT, Cancelled
from tests.support.model_files import published, write_hollow
from tests.support.tiny_captioners import save_tiny_captioner

pytestmark = pytest.mark.heavy

CPU = torch.device("cpu")
CAT = Image.fromarray(skimage.data.chelsea()).resize((128, 96))
CUP = Image.fromarray(skimage.data.coffee()).resize((64, 64))
each_class = pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_5_vl", "llava"])


class Link:
    def __init__(self):
        self.cancelled, self.lines = threading.Event(), []

    def progress(self, *_):
        pass

    def tell(self, _name, _provider, line):
        self.lines.append(line)


def policy_of(backend):
    return replace(get_backend(backend).policy(Host(), None), backend=backend)


@pytest.fixture(autouse=True)
def usual_policy_afterwards():
    yield
    apply_policy(policy_of("cpu"))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(
        lambda kind: save_tiny_captioner(kind, tmp_path_factory.mktemp("vlm") / kind)
    )


def describer_of(path, link=None, policy=None, vram_gib=100):
    budget = DeviceBudget(policy=policy or policy_of("cpu"), vram_gib=vram_gib, ram_gib=100)
    files = find_vision_language_model(str(path), SILENT)
    return TransformersDescriber(files, "Tiny", budget, "it is a test", link or Link())


def questions_for(describer):
    clip = [CUP, CAT.resize(CUP.size)][: describer.most_frames]
    return [Question([CAT], "Say it."), Question([CUP], "Say it."), Question(clip, "And this?")]


def logits(model, files):
    inputs = Prompts.of(files).batch([Question([CAT], "Say it.")])
    moved = {name: value.to(model.device) for name, value in inputs.items()}
    with torch.no_grad():
        return (
            model(**moved | {"pixel_values": moved["pixel_values"].to(model.dtype)})
            .logits.flatten()
            .float()
            .cpu()
        )


@each_class
def test_a_padded_batch_says_what_the_stock_model_says_of_each_alone(saved, kind):
    describer = describer_of(saved(kind))
    questions = questions_for(describer)
    answers = describer.describe(questions, 8)

    prompts = Prompts.of(find_vision_language_model(str(saved(kind)), SILENT))
    stock = AutoModelForImageTextToText.from_pretrained(saved(kind))
    for question, answer in zip(questions, answers, strict=True):
        inputs, ends = prompts.batch([question]), list(prompts.markers)
        tokens = stock.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=ends)
        new = tokens[0, inputs["input_ids"].shape[1] :].tolist()
        assert answer.text == prompts.tokenizer.decode(new, skip_special_tokens=True)
        assert answer.is_cut_off == (new[-1] not in ends)
    assert answers[0].text != answers[1].text


@each_class
def test_quantized_and_swapped_blocks_stay_close(saved, kind):
    files = find_vision_language_model(str(saved(kind)), SILENT)
    fits = Fit(), Fit("int8"), Fit("nf4"), Fit("nf4", 1)
    exact, int8, nf4, swapped = (logits(load(files, CPU, torch.float32, f), files) for f in fits)
    assert torch.cosine_similarity(exact, int8, 0) > 0.99
    assert (exact - int8).norm() < (exact - nf4).norm()
    assert not torch.equal(exact, int8)
    assert torch.equal(nf4, swapped)


def test_an_oom_and_an_overflow_each_lead_to_a_plan_that_works(saved, monkeypatch):
    def faulty_load(files, device, dtype, fit):
        if fit == Fit():
            raise torch.OutOfMemoryError
        model = load(files, device, dtype, fit)
        if dtype == torch.float16:
            model.lm_head.weight.fill_(torch.inf)
        return model

    monkeypatch.setattr(describing, "load", faulty_load)
    link, policy = Link(), replace(policy_of("cpu"), dtypes=("fp16", "fp32"))
    assert describer_of(saved("llava"), link, policy).describe([Question([CAT], "Say it.")], 2)
    assert link.lines == [
        f"Running Tiny on the CPU in {dtype} with int8 weights, because it is a test."
        for dtype in ("fp16", "fp32")
    ]


def test_what_cannot_work_is_explained(saved):
    folder, link = saved("qwen3_vl"), Link()
    with pytest.raises(ImpastoError, match="Tiny does not fit in the free memory"):
        describer_of(folder, vram_gib=1).describe([Question([CAT], "Say it.")], 2)
    describer = describer_of(folder, link)
    with pytest.raises(ImpastoError, match="Tiny does not see pictures"):
        require_sight(describer, "")
    with pytest.raises(Refused, match="one of the model's <markers>"):
        describer.describe([Question([CAT], "Say <|image_pad|>")], 2)
    link.cancelled.set()
    with pytest.raises(Cancelled):
        describer.describe([Question([CAT], "Say it.")], 2)


@pytest.mark.parametrize("family", known_encoders())
def test_a_familys_encoder_writes_with_its_own_weights(tiny_model, family):
    files = find_vision_language_model(str(tiny_model(family) / "text_encoder"), SILENT)
    model = load(files, CPU, torch.float32, Fit())
    own = load_component(ModelFolder.open(tiny_model(family)), "text_encoder", CPU, torch.float32)
    head = getattr(own, "lm_head", own.get_input_embeddings())
    assert torch.equal(model.lm_head.weight, head.weight)
    torch.testing.assert_close(
        model.model.state_dict(), own.base_model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("family", known_encoders())
def test_a_full_size_file_from_comfyui_has_all_that_captioning_needs(family, tmp_path):
    model = blueprint_folder(family_spec(family))
    weights = meta_model(model, "text_encoder").state_dict()
    named = published(model.class_of("text_encoder")[1], model.config("text_encoder"), weights)
    named |= {name: weights[name] for name in weights.keys() & {"lm_head.weight"}}
    file = write_hollow(tmp_path / "encoder.safetensors", {n: w.shape for n, w in named.items()})
    files = find_vision_language_model(str(file), SILENT)
    assert size_of(files).model_dump() == pytest.approx(
        known_encoders()[family].size.model_dump(), abs=1
    )

    empty = loading._empty(files, torch.float32)
    assert len(loading._matched(empty, files.tensors)) == len(named)
    prompts = Prompts.of(files)
    inputs = prompts.batch([Question([CAT, CAT], "Say it.")])
    assert (inputs["input_ids"] == empty.config.image_token_id).sum() * 4 == len(
        inputs["pixel_values"]
    )
    assert inputs["pixel_values"].shape[1] == empty.model.visual.patch_embed.proj.weight[0].numel()
    assert "<|im_end|>" in prompts.markers.values()


@pytest.mark.parametrize(
    ("pruned", "said"),
    [
        ("lm_head", "no output head"),
        ("visual.", "no vision tower"),
        ("layers.1.", "lacks model.lang"),
    ],
)
def test_a_pruned_encoder_is_refused(tiny_model, tmp_path, pruned, said):
    folder = shutil.copytree(tiny_model("qwen-image"), tmp_path / "model")
    file = folder / "text_encoder" / "model.safetensors"
    save_file({n: t.clone() for n, t in load_file(file).items() if pruned not in n}, file)
    with pytest.raises(Refused, match=said):
        describer_of(folder).describe([Question([CAT], "Say it.")], 2)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("backend", ["cuda", "zluda"])
@each_class
def test_the_card_agrees_with_the_cpu_under_each_policy(saved, kind, backend):
    files, link = find_vision_language_model(str(saved(kind)), SILENT), Link()
    on_cpu = {f: logits(load(files, CPU, torch.float32, f), files) for f in (Fit(), Fit("nf4", 1))}
    describer = describer_of(saved(kind), link, policy_of(backend))
    assert len(describer.describe(questions_for(describer), 8)) == 3
    assert ("ZLUDA with math attention and no cuDNN" in link.lines[0]) == (backend == "zluda")
    for fit, expected in on_cpu.items():
        found = logits(load(files, torch.device("cuda"), torch.float32, fit), files)
        assert torch.cosine_similarity(found, expected, 0) > 0.999
