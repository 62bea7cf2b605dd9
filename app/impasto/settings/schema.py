"""Every setting of a run, with its explanation. None means that Impasto chooses."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from impasto.settings.data import DataSettings
from impasto.settings.values import FileName, FilePath, PathText, Patterns, listed
from impasto.settings.values import Number as Number
from impasto.settings.values import Table as Table
from impasto.settings.values import Whole as Whole
from impasto.settings.values import setting as setting
from impasto_backends.policy import AttentionKernel, Dtype

Precision = Dtype
Method = Literal["lora", "dora", "loha", "lokr", "embedding", "full"]
OptimizerName = Literal["adamw", "adamw8bit", "adafactor", "lion", "prodigy", "schedule_free"]
MAX_RANK = 1024
# Since 2, every picture weighs the same in short batches too, each expert has its own schedule,
# DoRA's magnitudes do not decay, and flawed pictures are the last to be held out.
REVISION = 2


class ModelSettings(Table):
    source: PathText | None = setting(
        None, "The model to teach: a catalog name, a Hugging Face id, a folder or a file."
    )
    vae: PathText | None = setting(
        None, "A VAE's file or folder, in place of the model's own or the library's."
    )
    text_encoders: Annotated[tuple[PathText, ...], BeforeValidator(listed)] = setting(
        (), "Text or vision encoders' files or folders, in any order, in place of the model's own."
    )
    tokenizer: PathText | None = setting(
        None, "For a model file: the folder of its Qwen or UMT5 tokenizer. Found unless set."
    )
    low_noise: PathText | None = setting(
        None, "Wan 2.2 A14B as two files: the low-noise expert's. Found by its name unless set."
    )
    expert: Literal["high_noise", "low_noise"] | None = setting(
        None, "Wan 2.2 A14B: train this expert alone. Both, unless set."
    )
    variant: str | None = setting(
        None, "What a model file is, where its header cannot tell: qwen-image/edit, wan/t2v-14b."
    )
    is_base: bool = setting(
        False, "Train it as a base model, though its name suggests a distilled model or a relative."
    )
    prediction: Literal["epsilon", "v"] | None = setting(
        None, "What an SD or DDPM model predicts. Read from the model unless set."
    )
    zero_terminal_snr: bool | None = setting(
        None,
        "The last timestep is pure noise, as in many v-prediction models. Read from the model.",
    )
    image_to_video: bool | None = setting(
        None, "Wan 2.2 5B: continue each clip from its first frame. Off is text-to-video."
    )


class AdapterSettings(Table):
    rank: Whole | None = setting(
        None,
        "The adapter's size. Higher holds more detail and makes a larger file.",
        ge=1,
        le=MAX_RANK,
    )
    alpha: Number | None = setting(
        None, "The adapter is scaled by alpha / rank. Equal to the rank unless set.", gt=0
    )
    layers: Literal["usual", "attention", "feed_forward"] = setting(
        "usual", "Which of the model's usual layers get the adapter."
    )
    include: Patterns = setting(
        (), "Adapt only layers whose names hold one of these regular expressions."
    )
    exclude: Patterns = setting(
        (), "Leave out layers whose names hold one of these regular expressions."
    )
    factor: Whole | None = setting(
        None, "LoKr: the most rows of its small factor. Lower makes a larger adapter.", ge=2
    )
    start: FilePath | None = setting(None, "An adapter file to go on from.")


class EmbeddingSettings(Table):
    tokens: Whole = setting(4, "Textual inversion: vectors learned for the trigger.", ge=1, le=32)
    start: str = setting("", "Words whose meaning the vectors start from, such as 'dog'.")


class PriorSettings(Table):
    target: Literal["pictures", "model"] = setting(
        "pictures",
        "What keeps the model's old knowledge: the regularisation pictures themselves, or the "
        "frozen model's own prediction, which also works without such pictures.",
    )
    weight: Number = setting(1.0, "How much the old knowledge counts beside the new.", gt=0)
    subject: str = setting(
        "", "With no regularisation pictures: what stands in for the trigger word, such as 'dog'."
    )


class TrainSettings(Table):
    purpose: Literal["character", "style", "object"] = setting(
        "character", "What is learned. It sets the usual rank, mirroring and schedule."
    )
    method: Method = setting(
        "lora", "What is trained: an adapter of four kinds, a word's embedding, or the full model."
    )
    steps: Whole | None = setting(
        None, "Optimizer steps. Follows the number of pictures unless this or epochs is set.", ge=1
    )
    epochs: Whole | None = setting(None, "Passes over the data, in place of steps.", ge=1)
    until: Literal["steps", "good"] = setting(
        "steps",
        "good: end when the result stops improving. The run's length is then a limit: four "
        "times the usual, unless you set it.",
    )
    batch_size: Whole | None = setting(None, "Pictures on the GPU at once.", ge=1, le=4096)
    accumulation: Whole = setting(
        1, "Batches summed into one step: a larger batch at no cost in memory.", ge=1, le=4096
    )
    learning_rate: Number | None = setting(
        None, "How far each step moves. Too high burns the pictures; too low learns nothing.", gt=0
    )
    text_learning_rate: Number = setting(
        0.0, "SD1.5 and SDXL: also adapt the text encoders, at this rate. 0 leaves them.", ge=0
    )
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "polynomial"] = setting(
        "constant", "How the learning rate falls after the warm-up."
    )
    warmup_steps: Whole | None = setting(
        None, "Steps over which the rate rises from zero. 5 % of the run, at most 100.", ge=0
    )
    cycles: Whole = setting(3, "Cycles of the cosine_restarts schedule.", ge=1)
    power: Number = setting(2.0, "Exponent of the polynomial schedule.", gt=0)
    optimizer: Annotated[OptimizerName, BeforeValidator(lambda name: str(name).lower())] = setting(
        "adamw", "The optimizer. A full fine-tune takes adafactor unless this is set."
    )
    ema: Number = setting(
        0.0, "Export a moving average of the weights, with this decay. 0 is off.", ge=0, lt=1
    )
    weight_decay: Number = setting(0.01, "Pulls the adapter's weights towards zero.", ge=0)
    beta1: Number = setting(0.9, "AdamW's memory of the gradient.", ge=0, lt=1)
    beta2: Number = setting(0.999, "AdamW's memory of the gradient's size.", ge=0, lt=1)
    clip_norm: Number = setting(1.0, "Larger gradients are scaled down to this. 0 is off.", ge=0)
    precision: Precision | None = setting(
        None, "The number type of the model. The fastest that the card gets right, unless set."
    )
    seed: Whole = setting(0, "Decides data order, noise and the adapter's start.", ge=0, lt=2**63)
    order_shift: Whole = setting(
        0, "Batches added to the place in the data. Keeps it when the number of GPUs changes."
    )
    expert_turn: Whole | None = setting(
        None, "Wan 2.2 A14B: steps that one expert trains before the other's turn. Up to 50.", ge=1
    )
    extended_at: Whole = setting(
        0, "The step at which the run was made longer, and warms up again. Resuming sets it.", ge=0
    )
    extended_from: Whole = setting(
        0, "The run's length before it was made longer. Resuming sets it.", ge=0
    )
    revision: Whole = setting(
        REVISION,
        "The version of the training arithmetic. A run keeps the one that it began with.",
        ge=1,
        le=REVISION,
    )

    @property
    def trains_text(self) -> bool:
        return self.method == "embedding" or self.text_learning_rate > 0

    @model_validator(mode="before")
    @classmethod
    def _optimizer_suits_the_method(cls, values: Any) -> Any:
        is_full = isinstance(values, dict) and values.get("method") == "full"
        return {"optimizer": "adafactor"} | values if is_full else values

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
    low_noise_shift: Number | None = setting(
        None, "Wan 2.2 A14B: the low-noise expert's shift: 1, unless you set one for both.", gt=0
    )
    mix: Literal["fixed", "adaptive"] | None = setting(
        None,
        "adaptive: train most at the noise levels where the held-out loss has fallen most. Usual "
        "for adapters of picture models, if pictures are held out and you set no other noise.",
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
    patience: Whole = setting(
        0,
        "End the run after this many judgements with no higher likeness; in a run that is not "
        "judged, validations with no lower loss. 0 is never.",
        ge=0,
    )


Prompts = Annotated[
    tuple[str, ...] | None,
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class SampleSettings(Table):
    every: Whole | None = setting(
        None, "Steps between samples; as save.every unless set. 0 is never.", ge=0
    )
    prompts: Prompts = setting(
        None,
        "What to draw; [trigger] stands for the trigger word. The judge's unless set, or some "
        "captions if sample.every is 0.",
    )
    count: Whole | None = setting(None, "Pictures per prompt, each with its own seed.", ge=1, le=64)
    steps: Whole | None = setting(None, "Denoising steps per sample.", ge=1, le=1000)
    guidance: Number | None = setting(None, "How strictly samples follow the prompt.", ge=0)
    width: Whole | None = setting(None, "Sample width; data.resolution unless set.", ge=32, le=4096)
    height: Whole | None = setting(
        None, "Sample height; data.resolution unless set.", ge=32, le=4096
    )
    frames: Whole | None = setting(
        None, "Video models: a sample's frames, 4n + 1. As data.frames unless set.", ge=1, le=257
    )
    picture: FilePath | None = setting(
        None, "The picture that samples animate or edit. One from the data, unless set."
    )
    seed: Whole = setting(0, "The samples' seed, the same at every step.", ge=0, lt=2**63)


class JudgeSettings(Table):
    rounds: Whole | None = setting(
        None,
        "Seeds that each sampled step is judged on: 1, or more for small pictures and for runs "
        "that end by the verdict. 0 is never.",
        ge=0,
        le=64,
    )
    model: str = setting(
        "facebook/dinov2-small",
        "The DINOv2 that judges likeness: a Hugging Face id or a folder. none: colours alone.",
    )
    subject_prompts: Prompts = setting(
        None, "Prompts that show likeness and copying. Some captions, unless set."
    )
    scene_prompts: Prompts = setting(
        None, "Prompts unlike the captions, which show following. The purpose's, unless set."
    )
    stranger_prompts: Prompts = setting(
        None, "Prompts without the trigger word, which show leak. From the captions, unless set."
    )


class SaveSettings(Table):
    name: FileName | None = setting(
        None, "The adapter's file name. The run folder's name unless set.", max_length=200
    )
    every: Whole | None = setting(
        None, "Steps between checkpoints: a tenth of the run unless set. 0: only at the end.", ge=0
    )
    keep: Whole = setting(
        20, "The newest checkpoints to keep, besides the best, finished and marked ones.", ge=1
    )
    dtype: Literal["fp16", "fp32"] = setting("fp16", "The number type of the exported adapter.")
    retry_seconds: Whole | None = setting(
        None, "How long a run waits for room to save. For as long as it takes, unless set.", ge=0
    )


class LogSettings(Table):
    tensorboard: bool = setting(
        False, "Also write losses and samples for TensorBoard, to the run's tensorboard folder."
    )


class DeviceSettings(Table):
    backend: str | None = setting(
        None, "cuda, rocm, zluda, mps, xpu or cpu. The one that was set up, unless set."
    )
    gpu: Whole | None = setting(None, "The GPU's number in `impasto doctor`.", ge=0)
    gpus: Annotated[tuple[Annotated[Whole, Field(ge=0)], ...] | None, BeforeValidator(listed)] = (
        setting(None, "Train on several GPUs at once: their numbers, in place of device.gpu.")
    )
    ranks: Whole | None = setting(None, "The GPUs of all machines. Only torchrun sets it.", ge=1)
    sequence_split: Whole = setting(
        1, "Wan: this many GPUs share each clip's tokens, so that longer clips fit.", ge=1
    )
    memory_gib: Number | None = setting(None, "Use at most this much of the GPU's memory.", gt=0)
    memory_fraction: Number | None = setting(
        None, "Use at most this share of the GPU's memory.", gt=0, le=1
    )
    ram_gib: Number | None = setting(None, "Plan for at most this much RAM.", gt=0)

    @property
    def first_gpu(self) -> int | None:
        """On the processor, the numbers only say how many ranks there are."""
        if self.backend == "cpu":
            return None
        return self.gpus[0] if self.gpus else self.gpu

    @property
    def count(self) -> int:
        return self.ranks or len(self.gpus or ()) or 1

    @property
    def replicas(self) -> int:
        """How many batches of train.batch_size are trained side by side."""
        return max(1, self.count // self.sequence_split)

    @field_validator("gpus")
    @classmethod
    def _each_gpu_once(cls, gpus: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if gpus and len(set(gpus)) < len(gpus):
            raise ValueError("should name each GPU once")
        return gpus or None

    @model_validator(mode="after")
    def _one_choice_of_gpus(self) -> Self:
        if self.gpu is not None and self.gpus:
            raise ValueError("device.gpu and device.gpus are both set; keep one")
        return self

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
    offload: bool | None = setting(
        None, "Keep the recomputed blocks' inputs in RAM until the backward pass needs them."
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
    attention: AttentionKernel | None = setting(
        None, "The attention kernel. The fastest that passes its test, unless set."
    )
    vae_on_cpu: bool = setting(
        False, "Run the VAE on the CPU, which is slow. Turn it on if the driver crashes in it."
    )


class Settings(Table):
    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    adapter: AdapterSettings = AdapterSettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    prior: PriorSettings = PriorSettings()
    train: TrainSettings = TrainSettings()
    noise: NoiseSettings = NoiseSettings()
    validation: ValidationSettings = ValidationSettings()
    sample: SampleSettings = SampleSettings()
    judge: JudgeSettings = JudgeSettings()
    save: SaveSettings = SaveSettings()
    log: LogSettings = LogSettings()
    device: DeviceSettings = DeviceSettings()
    memory: MemorySettings = MemorySettings()
