"""SmolVLM's published weights: downloaded, converted, and compared with transformers."""

import json
import shutil
from pathlib import Path

import pytest
import skimage.data

from impasto.captioning.convert import converted
from impasto.captioning.fetch import find_model
from impasto.captioning.models import DamagedModel
from impasto.captioning.prose import OnnxDescriber
from impasto.captioning.routing import CPU, Route
from impasto.captioning.runtime import Runtime
from impasto.dataset.media.pictures import read_picture
from impasto_system.progress import SILENT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("smolvlm")]

PHOTOS = Path(skimage.data.__file__).parent
SHOWN = {
    "chelsea.png": "cat",
    "coffee.png": "cup",
    "rocket.jpg": "rocket",
    "astronaut.png": "astronaut",
}


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smolvlm")
    yield folder
    shutil.rmtree(folder)  # The graphs take a gigabyte.


@pytest.fixture(autouse=True)
def convert_only_once(home, shared_home, monkeypatch):
    monkeypatch.setenv("IMPASTO_HOME", str(shared_home))


def test_real_photos_are_described_correctly(impasto, tmp_path):
    for name in SHOWN:
        shutil.copy(PHOTOS / name, tmp_path)
    result = json.loads(
        impasto("caption", tmp_path, "--captioner", "prose", "--cpu", "--json").stdout
    )
    assert result["done"] == len(SHOWN)
    for name, thing in SHOWN.items():
        words = (tmp_path / name).with_suffix(".txt").read_text().replace(".", " ").split()
        assert thing in words


def test_transformers_describes_a_real_photo_and_says_where_it_runs(impasto, tmp_path):
    shutil.copy(PHOTOS / "chelsea.png", tmp_path)
    said = impasto("caption", tmp_path, "--library", "transformers", "--cpu").stderr
    assert "Using SmolVLM 256M." in said
    assert "Running SmolVLM 256M on the CPU in fp32, because you asked for it." in said
    assert (tmp_path / "chelsea.txt").read_text().startswith("A cat ")


def test_a_batch_gives_the_tokens_that_transformers_gives_one_by_one():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    source = find_model("prose", None, SILENT).folder
    question = "Write a caption for this image."
    ours = OnnxDescriber(Runtime(Route(CPU, "")), source, converted(source, SILENT), "SmolVLM")
    pictures = [read_picture(PHOTOS / name) for name in ("chelsea.png", "astronaut.png")]
    answers = ours.generate([ours.prepare(picture) for picture in pictures], question, 64)
    assert len(answers[0]) < len(answers[1]) < 64

    processor = AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": question}]
    chat = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    end = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")
    for picture, answer in zip(pictures, answers, strict=True):
        inputs = processor(
            text=prompt, images=[picture], do_image_splitting=False, return_tensors="pt"
        )
        assert ours.prepare(picture) == pytest.approx(
            inputs["pixel_values"][0, 0].numpy(), abs=0.02
        )
        tokens = model.generate(**inputs, max_new_tokens=64, do_sample=False, eos_token_id=end)
        assert [*answer, end] == tokens[0, inputs["input_ids"].shape[1] :].tolist()


def test_a_folder_of_onnx_graphs_is_used_as_it_is(impasto, tmp_path):
    source, folder = find_model("prose", None, SILENT).folder, tmp_path / "model"
    shutil.copytree(converted(source, SILENT), folder / "onnx", copy_function=shutil.copy)
    for name in ("config.json", "tokenizer.json"):
        shutil.copy(source / name, folder)
    shutil.copy(PHOTOS / "chelsea.png", tmp_path)
    question = "What animal is this? Answer in one word."
    impasto("caption", tmp_path, "--model", folder, "--instruction", question)
    assert (tmp_path / "chelsea.txt").read_text().strip(".\n").lower() == "cat"

    with (folder / "onnx" / "vision_encoder.weights").open("r+b") as weights:
        weights.truncate(2**20)
    said = impasto("caption", tmp_path, "--model", folder, "--overwrite", status=2).stderr
    assert "vision_encoder.onnx is cut off or damaged" in said
    shutil.rmtree(folder)


def test_cut_off_weights_leave_no_conversion_behind(tmp_path, shared_home):
    source = find_model("prose", None, SILENT).folder
    shutil.copy(source / "config.json", tmp_path)
    with (source / "model.safetensors").open("rb") as whole:
        (tmp_path / "model.safetensors").write_bytes(whole.read(2**20))
    before = set(shared_home.rglob("onnx*/"))
    with pytest.raises(DamagedModel, match=r"model\.safetensors is cut off"):
        converted(tmp_path, SILENT)
    assert set(shared_home.rglob("onnx*/")) == before
