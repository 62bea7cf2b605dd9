"""What each quantized mode does to the gradient and to likeness, on models that have been trained.

    python -m benchmarks.quantisation toyland [--subjects 3] [--steps 500] [--jobs N]
    python -m benchmarks.quantisation ddpm

Random weights have no outliers, so they would flatter every mode. `toyland` teaches a few subjects
in each mode, in about two minutes on a GPU, and shows the trial's cosine beside the true likeness.
`ddpm` gives the cosine for the CIFAR-10 DDPM on real photos, with its convolutions run as linear
layers so that all of it is quantized.
"""

import contextlib
import copy
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image
from torch import nn

from benchmarks.common import parser_for, print_header, print_row, scratch_folder
from benchmarks.toyland.trial import MODEL, TRIGGER, Scorer, write_photos
from impasto.engine import jobs
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.device.attention import use_attention
from impasto.engine.device.policy import apply_policy
from impasto.engine.link import RunLink
from impasto.engine.loading.placement import Placement
from impasto.engine.training.faithfulness import mean_cosine
from impasto.planning.faithfulness import ROUNDING_ERROR
from impasto.planning.plan import Mode, Plan
from impasto.planning.resolve import resolve
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.export import export_checkpoint
from impasto.settings.config_file import write_config
from impasto.settings.resolved import ResolvedAdapter
from impasto_backends.host import Host
from impasto_backends.registry import get_backend

DDPM = "google/ddpm-cifar10-32"
Loss = Callable[[nn.Module], torch.Tensor]
_FIRST_SUBJECT, _PHOTOS = 11, 20


def plans() -> dict[str, Plan]:
    has_gpu = torch.cuda.is_available()

    def plan(mode: Mode, rotate: bool = True) -> Plan:
        return Plan(
            precision="bf16" if has_gpu else "fp32",
            attention="flash",
            recompute=0,
            graph=has_gpu,
            weights=mode.weights,
            products=mode.products,
            exact_backward=mode.exact_backward,
            rotate=rotate,
        )

    def name(mode: Mode) -> str:
        return mode.weights + " products" * mode.products + ", forward only" * mode.exact_backward

    named = {name(mode): plan(mode) for mode in ROUNDING_ERROR}
    return named | {"int8 products, not rotated": plan(Mode("int8", True), rotate=False)}


def teach(plan: Plan, subject: int, steps: int, folder: Path) -> tuple[Path, float]:
    """Train on the plan as it is, which no planner then overrules. Return its file and cosine."""
    photos, run = write_photos(folder / "photos", subject, _PHOTOS), RunFolder(folder / "run")
    job = resolve(
        {
            "model": {"source": str(MODEL)},
            "data": {"folders": [photos], "resolution": 64, "trigger": TRIGGER},
            "train": {"steps": steps, "learning_rate": 5e-4, "seed": subject},
            "save": {"every": 0},
            "sample": {"every": 0},
            "judge": {"rounds": 0, "model": "none"},
        }
    )
    write_config(run.config, job.settings)
    policy = get_backend("cuda" if plan.graph else "cpu").policy(Host(), None)
    cosines, device = {Mode("full"): 1.0}, apply_policy(policy, plan.attention)
    use_attention(plan.attention)
    with contextlib.closing(RunLink(run)) as link:
        jobs.train(
            link, job.settings, job.model, job.data, plan, device, after_trial=cosines.update
        )
    export_checkpoint(list_checkpoints(run)[-1], job.settings, file := folder / "toy.safetensors")
    return file, cosines[plan.mode]


def toyland_row(subjects: int, steps: int, name: str) -> list[object]:
    torch.set_num_threads(1)
    plan, scorer, cosines, scores = plans()[name], Scorer(), [], []
    with scratch_folder() as scratch:
        for subject in range(_FIRST_SUBJECT, _FIRST_SUBJECT + subjects):
            file, cosine = teach(plan, subject, steps, scratch / str(subject))
            cosines.append(cosine)
            scores.append(scorer(file, subject))
    likeness = [score.likeness for score in scores]
    following = statistics.fmean(score.following for score in scores)
    return [
        name,
        f"{statistics.fmean(cosines):.4f}",
        statistics.fmean(likeness),
        likeness,
        following,
    ]


def compare_on_toyland(subjects: int, steps: int, processes: int) -> None:
    print_header("Mode", "Cosine", "Likeness", "By subject", "Following")
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        for row in pool.imap_unordered(functools.partial(toyland_row, subjects, steps), plans()):
            print_row(*row)


def photos(side: int) -> torch.Tensor:
    # Imported here, so that `toyland` runs without it.
    import skimage.data

    arrays = [
        getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")
    ]
    squares = np.stack([np.array(Image.fromarray(array).resize((side, side))) for array in arrays])
    return torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1


class UnfoldedConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._stride = convolution.stride[0]
        assert not isinstance(convolution.padding, str)
        self.unfold = nn.Unfold(convolution.kernel_size, 1, convolution.padding, self._stride)
        self.linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels)
        self.linear.weight = nn.Parameter(convolution.weight.flatten(1))
        assert convolution.bias is not None
        self.linear.bias = nn.Parameter(convolution.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        side = pixels.shape[-1] // self._stride
        rows: torch.Tensor = self.linear(self.unfold(pixels).mT.contiguous())
        return rows.mT.reshape(len(rows), -1, side, side)


def denoiser() -> tuple[nn.Module, Loss]:
    model: nn.Module = UNet2DModel.from_pretrained(DDPM)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and "block" in name:
            model.set_submodule(name, UnfoldedConvolution(layer))
    clean, timesteps = photos(32).repeat(2, 1, 1, 1), torch.arange(8) * 125 + 62
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    noisy = DDPMScheduler.from_pretrained(DDPM).add_noise(clean, noise, timesteps)
    return model, lambda model: (model(noisy, timesteps).sample - noise).square().mean()


def adapted(model: nn.Module, loss: Loss, plan: Plan) -> Adapter:
    """Return a new adapter on a copy of the model, with its first gradient."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    # As in a run, only the blocks are quantized.
    layers = {name: m for name, m in layers.items() if not name.startswith("time_embedding")}
    quantize = Placement.of(plan, lambda _: ()).quantize
    for name, layer in layers.items() if plan.weights != "full" else ():
        model.set_submodule(name, quantize(name, layer.weight, layer.bias, is_swapped=False))
    adapter = Adapter(model, list(layers), ResolvedAdapter(rank=16, alpha=16), "lora", 0, {})
    adapter.add_gradient_of(loss(model))
    return adapter


def compare_on_ddpm() -> None:
    (model, loss), modes = denoiser(), plans()
    exact = adapted(model, loss, modes.pop("full"))
    print_header("Mode", "Cosine")
    for name, plan in modes.items():
        cosine = mean_cosine(exact, adapted(model, loss, plan).gradient, exact.gradient)
        print_row(name, f"{cosine:.4f}")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", choices=["toyland", "ddpm"])
    parser.add_argument("--subjects", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=min(len(plans()), multiprocessing.cpu_count()))
    given = parser.parse_args()
    if given.model == "ddpm":
        compare_on_ddpm()
    else:
        compare_on_toyland(given.subjects, given.steps, given.jobs)


if __name__ == "__main__":
    main()
