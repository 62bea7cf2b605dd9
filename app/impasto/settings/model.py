"""Every setting of a run, with its explanation. None means that Impasto chooses."""

import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)


def _typed_number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"\s*-?\d*,\d+([eE][-+]?\d+)?\s*", value):
        return value.replace(",", ".")
    return value


def _typed_whole_number(value: object) -> object:
    # "1.000" is a thousand in much of the world, and would be read as one.
    if isinstance(value, bool) or (isinstance(value, str) and re.search(r"[.,]", value)):
        raise ValueError("should be a whole number, with no separators")
    return value


def _path_text(value: Any) -> Any:
    if isinstance(value, str) and any(unicodedata.category(c) == "Cc" for c in value):
        raise ValueError(
            "holds a control character, as when a Windows path is put in double quotes; "
            "use single quotes or forward slashes"
        )
    if value == "":
        raise ValueError("should not be empty")
    return value


def _file_name(value: str) -> str:
    if not value.strip(". ") or re.search(r'[<>:"/\\|?*\x00-\x1f]', value):
        raise ValueError('should be a file name, without any of < > : " / \\ | ? *')
    return value


Number = Annotated[float, BeforeValidator(_typed_number)]
Whole = Annotated[int, BeforeValidator(_typed_whole_number)]
Precision = Literal["bf16", "fp16", "fp32"]
CaptionLines = Literal["join", "first", "random"]
MaskSource = Literal["auto", "alpha", "off"]


def setting(default: Any, explanation: str, **limits: Any) -> Any:
    return Field(default, description=explanation, **limits)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _auto_means_unset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        optional = {name for name, field in cls.model_fields.items() if field.default is None}
        return {k: None if v == "auto" and k in optional else v for k, v in values.items()}


class ModelSettings(Table):
    source: Annotated[str, BeforeValidator(_path_text)] | None = setting(
        None, "The model to teach: a catalog name, a Hugging Face id, a folder or a file."
    )
    prediction: Literal["epsilon", "v"] | None = setting(
        None, "What an SD or DDPM model predicts. Read from the model unless set."
    )
    zero_terminal_snr: bool | None = setting(
        None,
        "The last timestep is pure noise, as in many v-prediction models. Read from the model.",
    )


class DataFolder(Table):
    path: Annotated[Path, BeforeValidator(_path_text)] = Field(
        description="A folder of pictures, read to any depth."
    )
    repeats: Whole = setting(
        1,
        "How often each picture is seen per epoch; a 10_name folder multiplies it.",
        ge=1,
        le=10_000,
    )
    trigger: str | None = setting(None, "A trigger word for this folder, in place of data.trigger.")
    masks: Annotated[Path, BeforeValidator(_path_text)] | None = setting(
        None, "A folder of masks named like the pictures. A relative one starts at `path`."
    )


class DataSettings(Table):
    folders: tuple[DataFolder, ...] = setting((), "The folders of pictures to learn from.")
    trigger: str = setting(
        "", "The word that calls up what was learned. Put first in captions that lack it."
    )
    resolution: Whole | None = setting(
        None, "Pictures are scaled to about this many pixels squared.", ge=32, le=4096
    )
    upscale: bool = setting(
        False, "Enlarge small pictures to the resolution, in place of training them at their size."
    )
    flip: bool = setting(False, "Mirror pictures at random. Bad for text and for faces.")
    caption_dropout: Number = setting(
        0.0, "The share of samples trained with no caption.", ge=0, le=1
    )
    caption_lines: CaptionLines = setting(
        "join", "For a caption of several lines: join them, take the first, or take one at random."
    )
    shuffle_tags: bool = setting(False, "Shuffle a caption's comma-separated tags.")
    keep_tags: Whole = setting(
        0, "Leading tags that are never shuffled. A leading trigger word always stays.", ge=0
    )
    tag_orders: Whole = setting(
        4, "Shuffled orders kept per caption. Each is encoded once and cached.", ge=1, le=64
    )
    masks: MaskSource = setting(
        "auto", "auto: mask files, where they exist. alpha: the pictures' transparency. off: none."
    )
    unmasked_weight: Number = setting(
        0.1, "How much the black part of a mask still counts. 0 ignores it.", ge=0, le=1
    )

    @field_validator("folders", mode="before")
    @classmethod
    def _paths_are_folders(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": entry} if isinstance(entry, str | Path) else entry for entry in entries]


class AdapterSettings(Table):
    rank: Whole | None = setting(
        None, "The adapter's size. Higher holds more detail and makes a larger file.", ge=1, le=1024
    )
    alpha: Number | None = setting(
        None, "The adapter is scaled by alpha / rank. Equal to the rank unless set.", gt=0
    )


class TrainSettings(Table):
    method: Literal["lora"] = setting("lora", "What is trained.")
    steps: Whole | None = setting(
        None, "Optimizer steps. Follows the number of pictures unless this or epochs is set.", ge=1
    )
    epochs: Whole | None = setting(None, "Passes over the data, in place of steps.", ge=1)
    batch_size: Whole | None = setting(None, "Pictures on the GPU at once.", ge=1, le=4096)
    accumulation: Whole = setting(
        1, "Batches summed into one step: a larger batch at no cost in memory.", ge=1, le=4096
    )
    learning_rate: Number | None = setting(
        None, "How far each step moves. Too high burns the pictures; too low learns nothing.", gt=0
    )
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "polynomial"] = setting(
        "constant", "How the learning rate falls after the warm-up."
    )
    warmup_steps: Whole | None = setting(
        None, "Steps over which the rate rises from zero. 5 % of the run, at most 100.", ge=0
    )
    cycles: Whole = setting(3, "Cycles of the cosine_restarts schedule.", ge=1)
    power: Number = setting(2.0, "Exponent of the polynomial schedule.", gt=0)
    optimizer: Annotated[Literal["adamw"], BeforeValidator(lambda name: str(name).lower())] = (
        setting("adamw", "The optimizer.")
    )
    weight_decay: Number = setting(0.01, "Pulls the adapter's weights towards zero.", ge=0)
    beta1: Number = setting(0.9, "AdamW's memory of the gradient.", ge=0, lt=1)
    beta2: Number = setting(0.999, "AdamW's memory of the gradient's size.", ge=0, lt=1)
    clip_norm: Number = setting(1.0, "Larger gradients are scaled down to this. 0 is off.", ge=0)
    precision: Precision | None = setting(
        None, "The number type of the model. The fastest that the card gets right, unless set."
    )
    seed: Whole = setting(0, "Decides data order, noise and the adapter's start.", ge=0, lt=2**63)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("train.steps and train.epochs both give the length; keep one")
        return self


class NoiseSettings(Table):
    offset: Number = setting(
        0.0, "Shifts the noise per channel, to learn very dark or bright pictures.", ge=0, le=1
    )
    min_snr_gamma: Number | None = setting(
        None, "SD and DDPM: weights nearly clean timesteps down. 5 is usual; 0 is off.", ge=0
    )
    distribution: Literal["uniform", "logit_normal", "mode"] | None = setting(
        None, "Flow models: how noise levels are drawn."
    )
    shift: Number | None = setting(
        None,
        "Flow models: above 1 favours noisier levels. Follows the picture size unless set.",
        gt=0,
    )
    logit_mean: Number = setting(0.0, "Centre of the logit_normal distribution.", ge=-10, le=10)
    logit_std: Number = setting(1.0, "Width of the logit_normal distribution.", gt=0, le=10)


class ValidationSettings(Table):
    every: Whole | None = setting(
        None, "Steps between validations; as save.every unless set. 0: only first and last.", ge=0
    )
    pictures: Whole | None = setting(
        None,
        "Pictures held out of training: a tenth, at most 8, and none of fewer than 10. "
        "With 0 the loss is measured on training pictures.",
        ge=0,
    )


class SampleSettings(Table):
    every: Whole | None = setting(
        None, "Steps between samples; as save.every unless set. 0 is never.", ge=0
    )
    prompts: tuple[str, ...] | None = setting(
        None, "What to draw; [trigger] stands for the trigger word. Some captions, unless set."
    )
    count: Whole | None = setting(None, "Pictures per prompt, each with its own seed.", ge=1, le=64)
    steps: Whole | None = setting(None, "Denoising steps per sample.", ge=1, le=1000)
    guidance: Number | None = setting(None, "How strictly samples follow the prompt.", ge=0)
    width: Whole | None = setting(None, "Sample width; data.resolution unless set.", ge=32, le=4096)
    height: Whole | None = setting(
        None, "Sample height; data.resolution unless set.", ge=32, le=4096
    )
    seed: Whole = setting(0, "The samples' seed, the same at every step.", ge=0, lt=2**63)

    @field_validator("prompts", mode="before")
    @classmethod
    def _one_prompt_is_a_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class SaveSettings(Table):
    name: Annotated[str, AfterValidator(_file_name)] | None = setting(
        None, "The adapter's file name. The run folder's name unless set.", max_length=200
    )
    every: Whole | None = setting(
        None, "Steps between checkpoints: a tenth of the run unless set. 0: only at the end.", ge=0
    )
    keep: Whole = setting(20, "The newest checkpoints to keep. The best one is always kept.", ge=1)
    dtype: Literal["fp16", "fp32"] = setting("fp16", "The number type of the exported adapter.")
    retry_seconds: Whole = setting(
        60, "How long a failing last save is tried again, while you free space.", ge=0
    )


class DeviceSettings(Table):
    backend: str | None = setting(
        None, "cuda, rocm, zluda, mps, xpu or cpu. The one that was set up, unless set."
    )
    gpu: Whole | None = setting(None, "The GPU's number in `impasto doctor`.", ge=0)
    memory_gib: Number | None = setting(None, "Use at most this much of the GPU's memory.", gt=0)
    memory_fraction: Number | None = setting(
        None, "Use at most this share of the GPU's memory.", gt=0, le=1
    )

    @model_validator(mode="after")
    def _one_cap(self) -> Self:
        if self.memory_gib is not None and self.memory_fraction is not None:
            raise ValueError("device.memory_gib and device.memory_fraction are both set; keep one")
        return self


class MemorySettings(Table):
    recompute: Number | None = setting(
        None,
        "The share of blocks recomputed in the backward pass (gradient checkpointing): "
        "1 needs the least memory, 0 is fastest. As few as fit, unless set.",
        ge=0,
        le=1,
    )
    weights: Literal["full", "int8", "fp8", "nf4"] | None = setting(
        None, "How the frozen model is stored: as it is, in 8 bits or in 4. Fewer are less exact."
    )
    products: bool | None = setting(
        None, "Also multiply in 8 bits, with int8 or fp8 weights. Faster, and less exact."
    )
    stream: Number | None = setting(
        None, "The share of the model that is kept in RAM and fetched as needed.", ge=0, le=1
    )
    overlap: bool | None = setting(
        None, "Fetch from RAM while the card computes. Turn it off if the driver faults."
    )
    compile: bool | None = setting(
        None, "Compile the model's blocks. On if the run is long enough to repay the wait."
    )
    graph: bool | None = setting(
        None, "Capture each bucket's step as a GPU graph. On wherever that works."
    )
    attention: Literal["cudnn", "flash", "efficient", "math"] | None = setting(
        None, "The attention kernel. The fastest that passes its test, unless set."
    )


class Settings(Table):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    adapter: AdapterSettings = AdapterSettings()
    train: TrainSettings = TrainSettings()
    noise: NoiseSettings = NoiseSettings()
    validation: ValidationSettings = ValidationSettings()
    sample: SampleSettings = SampleSettings()
    save: SaveSettings = SaveSettings()
    device: DeviceSettings = DeviceSettings()
    memory: MemorySettings = MemorySettings()
