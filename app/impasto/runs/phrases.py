"""A run's figures in words, the same in the terminal and in the window."""

from typing import Any

from impasto.planning.plan import checkpointed_share


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def size(count: float) -> str:
    if 0 < count < 2**20:
        return f"{max(1, count / 2**10):.0f} KiB"
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def pace(seconds_per_step: float) -> str:
    if seconds_per_step < 1:
        return f"{1000 * seconds_per_step:.0f} ms a step"
    return f"{seconds_per_step:.1f} s a step"


def describe_plan(plan: dict[str, Any]) -> str:
    """List what a memory plan turns on. A plan from an earlier release may lack some keys."""
    checkpointed, cosine = checkpointed_share(plan["recompute"], plan["stream"]), plan.get("cosine")
    kept = " but for attention" if plan.get("keep_attention") else ""
    passes = " in the forward pass" if plan.get("exact_backward") else ""
    parts = {
        f"{plan['precision']}, {plan['attention']} attention": True,
        f"gradient checkpointing on {checkpointed:.0%} of blocks{kept}": checkpointed,
        f"{plan['weights']} weights": plan["weights"] != "full",
        f"8-bit matmuls{passes}": plan["products"],
        f"gradient cosine {cosine or 0:.3f}": cosine is not None,
        f"block swap of {plan['stream']:.0%}": plan["stream"],
        "activations in RAM": plan.get("offload"),
        "VAE on the CPU": plan.get("vae") == "cpu",
        "compiled": plan["compile"],
        "captured in graphs": plan["graph"],
    }
    return ", ".join(phrase for phrase, applies in parts.items() if applies)


def devices(first: str, count: int) -> str:
    return f"{first} and {count - 1} more" if count > 1 else first
