"""Makes a subject's photos, and scores adapters by what stock diffusers draws with them.

python -m benchmarks.toyland.trial photos FOLDER [--subject N] [--count 20]
python -m benchmarks.toyland.trial score [ADAPTER]... [--subject N] [--sheet PNG]
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from diffusers import ChromaPipeline
from PIL import Image
from safetensors.torch import load_file

from benchmarks.toyland import world

MODEL, TRIGGER = Path(__file__).with_name("model"), "ohwx"


@dataclass(frozen=True)
class Score:
    # The share of the subject's six facts that are right: 0.19 by chance.
    likeness: float
    # The share of pictures with the place, size and background that were asked for.
    following: float
    # The likeness of toys that are drawn without the trigger word.
    leak: float
    # A photo, some pictures with the trigger word, and some without.
    strip: torch.Tensor = field(repr=False)


def subject_facts(subject: int, count: int) -> torch.Tensor:
    """Make up a subject. As in real photos, it has only some backgrounds and places."""
    torch.manual_seed(subject)
    identity, facts = world.random_facts(1)[0, world.IDENTITY], world.random_facts(count)
    facts[:, world.IDENTITY] = identity
    facts[:, world.BACKGROUND] %= 3
    facts[:, world.PLACE] %= 2
    return facts


def as_image(picture: torch.Tensor) -> Image.Image:
    pixels = ((picture.clamp(-1, 1) + 1) * 127.5).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def write_photos(folder: Path, subject: int, count: int) -> Path:
    folder.mkdir(parents=True)
    facts = subject_facts(subject, count)
    for index, picture in enumerate(world.draw(facts)):
        as_image(picture).save(folder / f"{index:02}.png")
        (folder / f"{index:02}.txt").write_text(world.caption(facts[index]))
    return folder


class Scorer:
    def __init__(self, model: Path = MODEL) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._pipeline = ChromaPipeline.from_pretrained(model, torch_dtype=torch.float32)
        self._pipeline.to(self._device).set_progress_bar_config(disable=True)
        self._reader = world.FactReader()
        self._reader.load_state_dict(load_file(MODEL.with_name("judge.safetensors")))

    @torch.no_grad()
    def __call__(self, adapter: Path | None, subject: int) -> Score:
        """Draw every scene once with the trigger word, and every other one without."""
        self._wear(adapter)
        (photo,) = world.draw(facts := subject_facts(subject, 1))
        asked = world.every_scene(facts[:, world.IDENTITY])
        captions = [world.caption(row) for row in asked]
        pictures = self._draw([f"{TRIGGER}, {caption}" for caption in captions])
        strangers = self._draw(captions[::2])
        right = (self._reader.read(pictures) == asked).float()
        leaked = (self._reader.read(strangers) == asked[::2]).float()
        return Score(
            likeness=round(right[:, world.IDENTITY].mean().item(), 2),
            following=round(right[:, world.SCENE].prod(1).mean().item(), 2),
            leak=round(leaked[:, world.IDENTITY].mean().item(), 2),
            strip=torch.cat([photo, *pictures[::5], *strangers[::4]], 2),
        )

    @torch.no_grad()
    def likeness(self, adapter: Path, subject: int) -> float:
        """Measure the likeness alone, which takes a third less time."""
        self._wear(adapter)
        asked = world.every_scene(subject_facts(subject, 1)[:, world.IDENTITY])
        pictures = self._draw([f"{TRIGGER}, {world.caption(row)}" for row in asked])
        return (self._reader.read(pictures) == asked)[:, world.IDENTITY].float().mean().item()

    def _wear(self, adapter: Path | None) -> None:
        self._pipeline.unload_lora_weights()
        if adapter:
            self._pipeline.load_lora_weights(str(adapter))

    @torch.no_grad()
    def draw(self, prompts: Sequence[str], adapter: Path, strength: float) -> torch.Tensor:
        """Draw prompts of one length, always from the same noise, with a LoRA at a strength."""
        self._pipeline.unload_lora_weights()
        self._pipeline.load_lora_weights(str(adapter), adapter_name="tried")
        self._pipeline.set_adapters("tried", strength)
        return self._draw(prompts)

    @torch.no_grad()
    def read(self, pictures: torch.Tensor) -> torch.Tensor:
        return self._reader.read(pictures)

    def _draw(self, prompts: Sequence[str]) -> torch.Tensor:
        text, empty = self._encode(prompts), self._encode([""] * len(prompts))
        pictures: torch.Tensor = self._pipeline(
            prompt_embeds=text,
            prompt_attention_mask=torch.ones_like(text[..., 0]),
            negative_prompt_embeds=empty,
            negative_prompt_attention_mask=torch.ones_like(empty[..., 0]),
            height=world.SIDE,
            width=world.SIDE,
            num_inference_steps=12,
            guidance_scale=2.0,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).images
        return 2 * pictures.cpu() - 1

    def _encode(self, prompts: Sequence[str]) -> torch.Tensor:
        """Encode prompts of one length, with no padding beyond Chroma's one token."""
        rows = [[*row, 0] for row in self._pipeline.tokenizer(list(prompts)).input_ids]
        tokens = torch.tensor(rows, device=self._device)
        text: torch.Tensor = self._pipeline.text_encoder(tokens, attention_mask=tokens != 0)[0]
        return text


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=["photos", "score"])
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--subject", type=int, default=1)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--sheet", type=Path)
    given = parser.parse_args()
    if given.command == "photos":
        write_photos(given.paths[0], given.subject, given.count)
        return
    scorer, strips = Scorer(), []
    for adapter in given.paths or [None]:
        print(adapter or "The base model", score := scorer(adapter, given.subject), flush=True)
        strips.append(score.strip)
    if given.sheet:
        as_image(torch.cat(strips, 1)).save(given.sheet)


if __name__ == "__main__":
    main()
