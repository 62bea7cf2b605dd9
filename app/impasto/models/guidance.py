"""When drawing uses classifier-free guidance."""


def uses_cfg(guidance: float, is_distilled: bool) -> bool:
    """Tell whether each step has a second pass, which is all that reads a negative prompt."""
    return guidance > 1 and not is_distilled
