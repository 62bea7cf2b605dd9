"""Every setting of a run, with its label and explanation. None means that Impasto chooses.

To add one, declare it in its table, here or in the file of its name, read it where it takes
effect, and run `python docs/reference.py`. Config files, `--set`, `impasto settings` and the
window's Advanced all follow from the declaration. `aliases` are other trainers' names, for search.
If Impasto is to choose its value, do that in planning/resolve.py and narrow its type in
resolved.py. If it does not suit every model or method, say so in planning/validate.py.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from impasto.settings.adapter import AdapterSettings, EmbeddingSettings
from impasto.settings.data import DataSettings
from impasto.settings.loss import LossSettings
from impasto.settings.noise import NoiseSettings
from impasto.settings.slider import USUAL_STRENGTHS, SliderSettings
from impasto.settings.values import (
    FileName,
    FilePath,
    Listed,
    Number,
    PathText,
    Table,
    Whole,
    fixed,
    run_state,
    setting,
)
from impasto_backends.policy import AttentionKernel, Dtype

Method = Literal["lora", "dora", "loha", "lokr", "slider", "embedding", "full"]
OptimizerName = Literal[
    "adamw", "adamw8bit", "adafactor", "came", "lion", "prodigy", "schedule_free"
]
Quality = Literal["draft", "standard", "finest"]
# As model.training_adapter: choose none, even for a distilled model.
NO_ADAPTER = "none"
# In revision 2, pictures in partial batches weigh as others do, each expert has its own schedule,
# DoRA's magnitudes do not decay, and flawed pictures are the last to be held out.
# In revision 3, captions are padded no further than ComfyUI pads them, and validation sees every
# held-out picture.
# In revision 4, several windows cover a long clip, and not only its start.
REVISION = 4
# Each is in steps, and can be given in epochs by the same key with "_epochs".
INTERVALS = ("save.every", "sample.every", "validation.every")
# Pairs of mutually exclusive settings.
ALTERNATIVES = (
    ("train.steps", "train.epochs"),
    ("train.steps", "train.minutes"),
    ("train.epochs", "train.minutes"),
    *((key, f"{key}_epochs") for key in INTERVALS),
    ("device.gpu", "device.gpus"),
    ("device.memory_gib", "device.memory_fraction"),
)


class ModelSettings(Table):
    source: PathText | None = setting(
        None,
        "Base model",
        "The base model: a catalog name, a Hugging Face id, a folder or a checkpoint file.",
        aliases="checkpoint pretrained_model_name_or_path base_model_name",
    )
    vae: PathText | None = setting(
        None,
        "VAE",
        "A VAE's file or folder, in place of the model's own or the library's.",
        aliases="autoencoder ae",
    )
    text_encoders: Listed[PathText] = setting(
        (),
        "Text encoders",
        "Text or vision encoders' files or folders, in any order, in place of the model's own.",
        aliases="clip_l clip_g t5xxl te",
    )
    tokenizer: PathText | None = setting(
        None,
        "Tokenizer",
        "For a model file: the folder of its Qwen or UMT5 tokenizer. Found unless set.",
    )
    low_noise: PathText | None = setting(
        None,
        "Low-noise expert",
        "Wan 2.2 A14B as two files: the low-noise expert's. Found by its name unless set.",
    )
    expert: Literal["high_noise", "low_noise"] | None = fixed(
        None, "Expert to train", "Wan 2.2 A14B: train this expert alone. Both, unless set."
    )
    variant: str | None = setting(
        None,
        "Model variant",
        "What a model file is, where its header cannot tell: qwen-image/edit, wan/t2v-14b.",
        aliases="model_type arch",
    )
    is_base: bool = setting(
        False,
        "Treat as a base model",
        "Train it as a base model, though its name suggests a distilled model or a relative.",
        aliases="turbo lightning",
    )
    training_adapter: PathText | None = fixed(
        None,
        "Training adapter",
        "A LoRA that keeps a distilled model's few steps: frozen in training, and left out of "
        "samples and your file. A file, or OWNER/REPOSITORY/FILE on Hugging Face. Chosen for "
        "Z-Image Turbo, Krea 2 Turbo and FLUX.1 schnell, and to steady Qwen-Image 2.1.",
        aliases="assistant_lora_path turbo distilled de-distill",
    )
    loras: Listed[FilePath] = fixed(
        (),
        "Train on top of LoRAs",
        "LoRAs that stay frozen in training and samples. Your file is without them.",
        aliases="base_weights lora_path merge_adapters stack",
    )
    lora_strengths: Listed[Annotated[Number, Field(ge=-10, le=10)]] = fixed(
        (),
        "Strengths of those LoRAs",
        "A strength for each of model.loras. 1 unless set.",
        aliases="base_weights_multiplier",
    )
    prediction: Literal["epsilon", "v"] | None = setting(
        None,
        "Prediction type",
        "What an SD or DDPM model predicts. Read from the model unless set.",
        aliases="v_parameterization vpred",
    )
    zero_terminal_snr: bool | None = setting(
        None,
        "Zero terminal SNR",
        "The last timestep is pure noise, as is usual with v-prediction. Read from the model.",
        aliases="ztsnr",
    )
    clip_skip: Whole = fixed(
        1,
        "Clip skip",
        "SD1.5: read captions this many layers from CLIP's end. 1 is the last; anime models like "
        "2. SDXL always reads the last but one.",
        aliases="text_encoder_layer_skip",
        ge=1,
        le=12,
    )
    image_to_video: bool | None = setting(
        None,
        "Image to video",
        "Wan 2.2 5B: continue each clip from its first frame. Off is text-to-video.",
        aliases="i2v",
    )

    @property
    def held_adapter(self) -> str | None:
        """The training adapter, unless there is none or it was declined."""
        return None if self.training_adapter == NO_ADAPTER else self.training_adapter


class PriorSettings(Table):
    target: Literal["pictures", "model"] = setting(
        "pictures",
        "Prior preservation",
        "Prior preservation keeps old knowledge by the regularisation pictures themselves, or by "
        "the frozen model's own prediction, which also works without such pictures.",
        aliases="dop diff_output_preservation dreambooth",
    )
    weight: Number = setting(
        1.0,
        "Prior loss weight",
        "The prior loss weight: the old knowledge against the new.",
        aliases="reg_weight",
        gt=0,
    )
    subject: str = setting(
        "",
        "Class word",
        "With no regularisation pictures: the class word that replaces the trigger, like 'dog'.",
        aliases="class_tokens",
    )


class TrainSettings(Table):
    purpose: Literal["character", "style", "object", "motion"] = fixed(
        "character",
        "What to learn",
        "What is learned. It sets the usual rank, mirroring, schedule and length of clips.",
        aliases="character person style object motion",
    )
    method: Method = fixed(
        "lora",
        "Method",
        "What is trained: a LoRA, DoRA or LyCORIS adapter, a slider LoRA, an embedding, or a full "
        "fine-tune.",
        aliases="network_module network_type peft_type lycoris finetune",
    )
    quality: Quality = fixed(
        "standard",
        "Quality",
        "Speed against quality. draft: half the steps, the noisiest on pictures of half the size. "
        "finest: twice the steps, and full size however short the time.",
    )
    steps: Whole | None = setting(
        None,
        "Steps",
        "Optimizer steps. Follows the number of pictures and the quality, unless set.",
        aliases="max_train_steps length iterations",
        ge=1,
    )
    epochs: Whole | None = setting(
        None,
        "Epochs",
        "Passes over the data, in place of steps.",
        aliases="max_train_epochs length",
        ge=1,
    )
    minutes: Number | None = setting(
        None,
        "Minutes",
        "Be ready in this time, in place of steps: the whole run with loading and samples, but not "
        "downloads. The steps follow from the GPU's speed, up to four times the usual.",
        aliases="length duration",
        gt=0,
        le=100_000,
    )
    until: Literal["steps", "good"] = setting(
        "steps",
        "Train until",
        "good: end when the result stops improving. The run's length is then a limit: four "
        "times the usual, unless you set it.",
        aliases="early_stopping",
    )
    batch_size: Whole | None = setting(
        None,
        "Batch size",
        "Pictures on the GPU at once.",
        aliases="train_batch_size bs vram",
        ge=1,
        le=4096,
    )
    accumulation: Whole = setting(
        1,
        "Gradient accumulation",
        "Gradient accumulation: batches summed into a step, at no cost in VRAM.",
        aliases="gradient_accumulation_steps",
        ge=1,
        le=4096,
    )
    learning_rate: Number | None = setting(
        None,
        "Learning rate",
        "LR: how far each step moves. Too high burns pictures; too low learns nothing.",
        aliases="lr unet_lr",
        gt=0,
    )
    text_learning_rate: Number = setting(
        0.0,
        "Text encoder learning rate",
        "SD1.5 and SDXL: also train the text encoders, at this rate. 0 leaves them.",
        aliases="text_encoder_lr te train_text_encoder network_train_unet_only",
        ge=0,
    )
    schedule: Literal["constant", "linear", "cosine", "cosine_restarts", "polynomial"] = setting(
        "constant",
        "LR scheduler",
        "The LR scheduler: how the learning rate falls after the warm-up.",
        aliases="learning_rate_scheduler",
    )
    warmup_steps: Whole | None = setting(
        None,
        "Warm-up steps",
        "Steps over which the rate rises from zero. 5 % of the run, at most 100.",
        aliases="lr_warmup_steps learning_rate",
        ge=0,
    )
    cycles: Whole = setting(
        3,
        "Scheduler cycles",
        "Cycles of the cosine_restarts schedule.",
        aliases="lr_scheduler_num_cycles",
        ge=1,
    )
    power: Number = setting(
        2.0,
        "Scheduler power",
        "Exponent of the polynomial schedule.",
        aliases="lr_scheduler_power",
        gt=0,
    )
    min_rate_ratio: Number = setting(
        0.0,
        "Minimum rate ratio",
        "The share of the learning rate that the scheduler falls to.",
        aliases="lr_scheduler_min_lr_ratio learning_rate_min_factor cosine_with_min_lr eta_min",
        ge=0,
        lt=1,
    )
    optimizer: Annotated[OptimizerName, BeforeValidator(lambda name: str(name).lower())] = setting(
        "adamw",
        "Optimizer",
        "The optimizer. A full fine-tune takes adafactor unless this is set.",
        aliases="optimizer_type 8bit",
    )
    ema: Number = setting(
        0.0,
        "EMA decay",
        "Export an exponential moving average of the weights: its decay. 0 is off.",
        ge=0,
        lt=1,
    )
    weight_decay: Number = setting(
        0.01,
        "Weight decay",
        "Pulls the adapter's weights towards zero.",
        aliases="optimizer_args wd",
        ge=0,
    )
    beta1: Number = setting(
        0.9,
        "Beta 1",
        "AdamW's memory of the gradient.",
        aliases="optimizer_args betas momentum",
        ge=0,
        lt=1,
    )
    beta2: Number = setting(
        0.999,
        "Beta 2",
        "AdamW's memory of the gradient's size.",
        aliases="optimizer_args betas",
        ge=0,
        lt=1,
    )
    clip_norm: Number = setting(
        1.0,
        "Gradient clipping",
        "Gradient clipping: the max grad norm. 0 is off.",
        aliases="max_grad_norm clip_grad_norm",
        ge=0,
    )
    guidance: Number = setting(
        1.0,
        "Guidance in training",
        "FLUX.1 dev and Kontext: the distilled guidance that the model is given in training. "
        "1 keeps it working in samples.",
        aliases="guidance_scale",
        ge=0,
        le=30,
    )
    precision: Dtype | None = setting(
        None,
        "Mixed precision",
        "Mixed precision: the model's dtype. The fastest that the GPU gets right, unless set.",
        aliases="train_dtype",
    )
    seed: Whole = setting(
        0, "Training seed", "Decides data order, noise and the adapter's start.", ge=0, lt=2**63
    )
    expert_turn: Whole | None = setting(
        None,
        "Steps per expert",
        "Wan 2.2 A14B: steps that one expert trains before the other's turn. Up to 50.",
        aliases="switch_boundary_every",
        ge=1,
    )
    order_shift: Whole = run_state(
        0,
        "Order shift",
        "Batches added to the place in the data. Keeps it when the number of GPUs changes.",
    )
    extended_at: Whole = run_state(
        0, "Extended at", "The step at which the run was made longer, and warms up again.", ge=0
    )
    extended_from: Whole = run_state(
        0, "Extended from", "The run's length before it was made longer.", ge=0
    )
    revision: Whole = run_state(
        REVISION,
        "Revision",
        "The version of the training arithmetic that a run keeps.",
        ge=1,
        le=REVISION,
    )

    @property
    def kind(self) -> Method:
        """The kind of weights that the method makes. A slider's are a LoRA's."""
        return "lora" if self.method == "slider" else self.method

    @property
    def trains_text(self) -> bool:
        return self.method == "embedding" or self.text_learning_rate > 0

    @model_validator(mode="before")
    @classmethod
    def _optimizer_suits_the_method(cls, values: Any) -> Any:
        is_full = isinstance(values, dict) and values.get("method") == "full"
        return {"optimizer": "adafactor"} | values if is_full else values


class ValidationSettings(Table):
    every: Whole | None = setting(
        None,
        "Validate every",
        "Steps between validations; as save.every unless set. 0: only first and last.",
        aliases="validate_every_n_steps validate_after",
        ge=0,
    )
    every_epochs: Whole | None = setting(
        None,
        "Epochs between validations",
        "Validate by epoch, in place of validation.every.",
        aliases="validate_every_n_epochs",
        ge=1,
    )
    pictures: Whole | None = setting(
        None,
        "Held-out pictures",
        "Pictures held out of training: a tenth, at most 8, and none of fewer than 10. "
        "With 0 the loss is measured on training pictures.",
        aliases="validation_split",
        ge=0,
    )
    patience: Whole = setting(
        0,
        "Early stopping patience",
        "Early stopping: end after this many judgements with no higher likeness; in a run that is "
        "not judged, validations with no lower loss. 0 is never.",
        ge=0,
    )


class SampleSettings(Table):
    every: Whole | None = setting(
        None,
        "Sample every",
        "Steps between samples; as save.every unless set. 0 is never.",
        aliases="sample_every_n_steps sample_after preview",
        ge=0,
    )
    every_epochs: Whole | None = setting(
        None,
        "Epochs between samples",
        "Draw samples by epoch, in place of sample.every.",
        aliases="sample_every_n_epochs",
        ge=1,
    )
    prompts: Listed[str] | None = setting(
        None,
        "Sample prompts",
        "What to draw; [trigger] stands for the trigger word. The judge's unless set, or some "
        "captions if sample.every is 0. A prompt may end in its own --n (negative prompt), --w, "
        "--h, --d (seed), --l (CFG) and --s (steps).",
        aliases="preview",
    )
    negative: str | None = setting(
        None,
        "Negative prompt",
        "What samples steer away from, if they have CFG and no --n of their own. Chosen for "
        "Illustrious and NoobAI.",
        aliases="negative_prompt neg",
    )
    count: Whole | None = setting(
        None, "Samples per prompt", "Pictures per prompt, each with its own seed.", ge=1, le=64
    )
    steps: Whole | None = setting(
        None,
        "Sample steps",
        "Denoising steps per sample.",
        aliases="diffusion_steps inference",
        ge=1,
        le=1000,
    )
    guidance: Number | None = setting(
        None,
        "CFG scale",
        "The CFG scale: how strictly to follow the prompt.",
        aliases="guidance_scale",
        ge=0,
    )
    width: Whole | None = setting(
        None, "Sample width", "Sample width; data.resolution unless set.", ge=32, le=4096
    )
    height: Whole | None = setting(
        None, "Sample height", "Sample height; data.resolution unless set.", ge=32, le=4096
    )
    frames: Whole | None = setting(
        None,
        "Sample frames",
        "Video models: a sample's frames, such as 33, 49 or 81. As data.frames unless set.",
        ge=1,
        le=257,
    )
    picture: FilePath | None = setting(
        None,
        "Sample start picture",
        "The picture that samples animate or edit. One from the data, unless set.",
        aliases="ctrl_img control",
    )
    references: Listed[FilePath] | None = setting(
        None,
        "Sample references",
        "Further pictures for the samples' edit, after sample.picture. Unless you set "
        "either, both come from the data.",
        aliases="ctrl_img_2 ctrl_img_3",
    )
    speed_lora: FilePath | None = setting(
        None,
        "Speed LoRA for samples",
        "A Lightning or Turbo LoRA, for samples alone. They then have the steps in its name, or "
        "8, and no CFG, unless you set those.",
        aliases="inference_lora_path lightning hyper preview",
    )
    seed: Whole = setting(
        0, "Sample seed", "The samples' seed, the same at every step.", ge=0, lt=2**63
    )

    @property
    def pictures(self) -> tuple[Path, ...]:
        """The start picture, if any, and then the further references."""
        return (self.picture, *(self.references or ())) if self.picture else ()


class JudgeSettings(Table):
    rounds: Whole | None = setting(
        None,
        "Judging rounds",
        "Seeds that each sampled step is judged on: 1, or more for small pictures and for runs "
        "that end by the verdict. 0 is never.",
        ge=0,
        le=64,
    )
    model: str = setting(
        "facebook/dinov2-small",
        "Judging model",
        "The DINOv2 that judges likeness: a Hugging Face id or a folder. none: colours alone.",
    )
    subject_prompts: Listed[str] | None = setting(
        None,
        "Subject prompts",
        "Prompts that show likeness and copying. Some captions, unless set.",
    )
    scene_prompts: Listed[str] | None = setting(
        None,
        "Scene prompts",
        "Prompts unlike the captions, which show following. The purpose's, unless set.",
    )
    stranger_prompts: Listed[str] | None = setting(
        None,
        "Prompts without the trigger",
        "Prompts without the trigger word, which show leak. From the captions, unless set.",
    )


class SaveSettings(Table):
    name: FileName | None = setting(
        None,
        "Name",
        "The adapter's file name. The run folder's name unless set.",
        aliases="output_name",
        max_length=200,
    )
    every: Whole | None = setting(
        None,
        "Save every",
        "Steps between checkpoints: a tenth of the run unless set. 0: only at the end.",
        aliases="save_every_n_steps backup_after",
        ge=0,
    )
    every_epochs: Whole | None = setting(
        None,
        "Epochs between saves",
        "Save by epoch, in place of save.every.",
        aliases="save_every_n_epochs",
        ge=1,
    )
    keep: Whole = setting(
        20,
        "Checkpoints to keep",
        "The newest checkpoints to keep, besides the best, finished and marked ones.",
        aliases="save_last_n_steps max_step_saves_to_keep rolling_backup_count",
        ge=1,
    )
    dtype: Literal["fp16", "fp32"] = setting(
        "fp16", "Save precision", "The precision of the exported file.", aliases="output_dtype"
    )
    retry_seconds: Whole | None = setting(
        None,
        "Seconds to retry a save",
        "How long a run waits for room to save. For as long as it takes, unless set.",
        ge=0,
    )


class LogSettings(Table):
    tensorboard: bool = setting(
        False,
        "TensorBoard",
        "Also write losses and samples for TensorBoard, to the run's tensorboard folder.",
        aliases="log_with logging_dir",
    )


class DeviceSettings(Table):
    backend: str | None = setting(
        None,
        "Backend",
        "cuda, rocm, zluda, mps, xpu or cpu. The one that was set up, unless set.",
        aliases="amd nvidia intel train_device",
    )
    gpu: Whole | None = setting(
        None, "GPU", "Which GPU, by its number. They count from 0.", aliases="card", ge=0
    )
    gpus: Listed[Annotated[Whole, Field(ge=0)]] | None = setting(
        None,
        "Several GPUs",
        "Multi-GPU training: the GPUs' numbers, in place of device.gpu.",
        aliases="gpu_ids multi_gpu",
    )
    ranks: Whole | None = run_state(
        None, "Ranks", "The GPUs of all machines. Only torchrun sets it.", ge=1
    )
    sequence_split: Whole = setting(
        1,
        "Sequence split",
        "Wan: this many GPUs share each clip's tokens, so that longer clips fit.",
        aliases="parallel",
        ge=1,
    )
    memory_gib: Number | None = setting(
        None, "VRAM limit", "Use at most this many GiB of VRAM.", gt=0
    )
    memory_fraction: Number | None = setting(
        None, "VRAM share", "Use at most this share of the VRAM.", gt=0, le=1
    )
    ram_gib: Number | None = setting(None, "RAM limit", "Plan for at most this much RAM.", gt=0)

    @property
    def first_gpu(self) -> int | None:
        """The first rank's GPU. On the CPU, the numbers only say how many ranks there are."""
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


class MemorySettings(Table):
    recompute: Number | None = setting(
        None,
        "Gradient checkpointing",
        "Gradient checkpointing: the share of blocks recomputed in the backward pass, besides "
        "swapped ones, which always are. 1 needs the least VRAM, 0 is fastest. As few as fit, "
        "unless set.",
        aliases="vram oom",
        ge=0,
        le=1,
    )
    offload: bool | None = setting(
        None,
        "Offload activations",
        "CPU offload of activations: save VRAM by keeping checkpointed blocks' inputs in RAM.",
        aliases="cpu_offload_checkpointing activation_offloading vram oom",
    )
    weights: Literal["full", "int8", "fp8", "int6", "nf4"] | None = setting(
        None,
        "Quantization",
        "Quantization of the frozen model, to 8, 6 or 4 bits. It saves VRAM, and is less exact.",
        aliases="quantized qtype fp8_base weight_dtype low_vram oom",
    )
    products: bool | None = setting(
        None,
        "8-bit matmuls",
        "With int8 or fp8 quantization, do the matmuls in 8 bits too. Faster, and less exact.",
        aliases="quantized w8a8",
    )
    stream: Number | None = setting(
        None,
        "Block swap",
        "Block swap: the share of blocks that wait in RAM, to save VRAM.",
        aliases="blocks_to_swap blockswap swapping layer_offload_fraction low_vram oom",
        ge=0,
        le=1,
    )
    overlap: bool | None = setting(
        None,
        "Prefetch swapped blocks",
        "Block swap: prefetch while the GPU computes. Turn it off if the driver faults.",
        aliases="async_offloading",
    )
    compile: bool | None = setting(
        None,
        "Compile",
        "Use torch.compile. On if the run is long enough to repay the wait.",
        aliases="torch_compile dynamo triton",
    )
    graph: bool | None = setting(
        None, "CUDA graphs", "Capture each bucket's step as a CUDA graph. On wherever that works."
    )
    attention: AttentionKernel | None = setting(
        None,
        "Attention kernel",
        "The attention kernel. The fastest that passes its test, unless set.",
        aliases="xformers sdpa",
    )
    vae_on_cpu: bool = setting(
        False,
        "VAE on the CPU",
        "Run the VAE on the CPU, which is slow. Turn it on if the driver crashes in it.",
    )


class Settings(Table):
    model: ModelSettings = Field(ModelSettings(), title="Model")
    data: DataSettings = Field(DataSettings(), title="Dataset")
    adapter: AdapterSettings = Field(AdapterSettings(), title="LoRA network")
    embedding: EmbeddingSettings = Field(EmbeddingSettings(), title="Embedding")
    slider: SliderSettings = Field(SliderSettings(), title="Slider")
    prior: PriorSettings = Field(PriorSettings(), title="Regularisation")
    train: TrainSettings = Field(TrainSettings(), title="Training")
    noise: NoiseSettings = Field(NoiseSettings(), title="Noise")
    loss: LossSettings = Field(LossSettings(), title="Loss")
    validation: ValidationSettings = Field(ValidationSettings(), title="Validation")
    sample: SampleSettings = Field(SampleSettings(), title="Samples")
    judge: JudgeSettings = Field(JudgeSettings(), title="Judging")
    save: SaveSettings = Field(SaveSettings(), title="Saving")
    log: LogSettings = Field(LogSettings(), title="Logging")
    device: DeviceSettings = Field(DeviceSettings(), title="Device")
    memory: MemorySettings = Field(MemorySettings(), title="VRAM and speed")

    @property
    def sample_strengths(self) -> tuple[float, ...]:
        """The strengths at which each sample is drawn."""
        if self.train.method != "slider":
            return (1.0,)
        return tuple(dict.fromkeys(self.slider.strengths or USUAL_STRENGTHS))
