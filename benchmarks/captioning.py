"""Seconds for each one-sentence caption on the CPU: Impasto beside transformers.

    python benchmarks/captioning.py [--repeats 3]

Both get SmolVLM-256M in float32, the same untiled photos and the same question, and are timed from
the decoded picture to the tokens. They take turns, and each figure is the best of the repeats.
"""

import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import parser_for, timed
from impasto.captioning.convert import converted
from impasto.captioning.fetch import find_model
from impasto.captioning.instructions import MOST_TOKENS, usual_instruction
from impasto.captioning.models import known_models
from impasto.captioning.prose import OnnxDescriber
from impasto.captioning.routing import CPU, Route
from impasto.captioning.runtime import Runtime
from impasto_system.progress import SILENT

PHOTOS = ("chelsea", "coffee", "rocket", "astronaut")
QUESTION = usual_instruction(None, None, "short", is_small=True)
Describe = Callable[[list[Image.Image]], list[list[int]]]


def impasto(source: Path) -> Describe:
    model = OnnxDescriber(Runtime(Route(CPU, "")), source, converted(source, SILENT), "SmolVLM")
    return lambda pictures: model.generate(
        list(map(model.prepare, pictures)), QUESTION, MOST_TOKENS["short"]
    )


def transformers(source: Path) -> Describe:
    processor = AutoProcessor.from_pretrained(known_models("prose")["smolvlm-256m"].hub_id)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    end = processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>")

    def describe(pictures: list[Image.Image]) -> list[list[int]]:
        inputs = processor(
            text=[prompt] * len(pictures),
            images=[[picture] for picture in pictures],
            do_image_splitting=False,
            return_tensors="pt",
        )
        rows = model.generate(**inputs, max_new_tokens=MOST_TOKENS["short"], eos_token_id=end)
        answers = rows[:, inputs["input_ids"].shape[1] :].tolist()
        return [answer[: answer.index(end)] if end in answer else answer for answer in answers]

    return describe


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    data = importlib.import_module("skimage.data")
    cases = {name: [Image.fromarray(getattr(data, name)())] for name in PHOTOS}
    cases["batch"] = [picture for (picture,) in cases.values()]
    source = find_model("prose", "smolvlm-256m", SILENT).folder
    engines = {"impasto": impasto(source), "transformers": transformers(source)}

    for case, pictures in cases.items():
        rounds = [[timed(engine, pictures) for engine in engines.values()] for _ in range(repeats)]
        best = [min(runs) for runs in zip(*rounds, strict=True)]
        count, (ours, theirs) = len(pictures), (tokens for _, _, tokens in best)
        result = {
            "case": case,
            "tokens": [len(answer) for answer in ours],
            "same_tokens": ours == theirs,
            "load": round(os.getloadavg()[0], 1) if hasattr(os, "getloadavg") else None,
        }
        for name, (wall, cpu, _) in zip(engines, best, strict=True):
            result[name] = {"wall_s": round(wall / count, 2), "cpu_s": round(cpu / count, 2)}
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
