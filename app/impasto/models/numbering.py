"""Key maps of UNets and VAEs. Publishers number their blocks in a row, and diffusers by level."""

from collections.abc import Callable, Iterator

from impasto.models.specs import Config

# Pairs of key prefixes: the file's, then diffusers'.
_Pairs = Iterator[tuple[str, str]]
_UNET_RESNET = {
    "in_layers.0": "norm1",
    "in_layers.2": "conv1",
    "emb_layers.1": "time_emb_proj",
    "out_layers.0": "norm2",
    "out_layers.3": "conv2",
    "skip_connection": "conv_shortcut",
}
_VAE_RESNET = {"nin_shortcut": "conv_shortcut"}
_VAE_ATTENTION = {
    "norm": "group_norm",
    "q": "to_q",
    "k": "to_k",
    "v": "to_v",
    "proj_out": "to_out.0",
}
_CAUSAL_RESNET = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def _block(theirs: str, ours: str, layers: dict[str, str]) -> _Pairs:
    yield theirs, ours
    for their_layer, our_layer in layers.items():
        yield f"{theirs}.{their_layer}", f"{ours}.{our_layer}"


def _unet(config: Config) -> _Pairs:
    slots = config["layers_per_block"] + 1
    for level, kind in enumerate(config["up_block_types"]):
        down, up = f"down_blocks.{level}", f"up_blocks.{level}"
        for place in range(slots):
            theirs = f"input_blocks.{slots * level + place + 1}"
            if place < slots - 1:
                yield from _block(f"{theirs}.0", f"{down}.resnets.{place}", _UNET_RESNET)
                yield f"{theirs}.1", f"{down}.attentions.{place}"
            else:
                yield f"{theirs}.0.op", f"{down}.downsamplers.0.conv"
            theirs = f"output_blocks.{slots * level + place}"
            yield from _block(f"{theirs}.0", f"{up}.resnets.{place}", _UNET_RESNET)
            yield f"{theirs}.1", f"{up}.attentions.{place}"
        yield f"{theirs}.{2 if 'Attn' in kind else 1}.conv", f"{up}.upsamplers.0.conv"
    for place in (0, 1):
        yield from _block(f"middle_block.{2 * place}", f"mid_block.resnets.{place}", _UNET_RESNET)


def _vae(config: Config) -> _Pairs:
    levels = len(config["block_out_channels"])
    for half, way in (("encoder", "down"), ("decoder", "up")):
        yield f"{half}.norm_out", f"{half}.conv_norm_out"
        middle = f"{half}.mid_block"
        yield from _block(f"{half}.mid.attn_1", f"{middle}.attentions.0", _VAE_ATTENTION)
        for place in (0, 1):
            yield f"{half}.mid.block_{place + 1}", f"{middle}.resnets.{place}"
        for level in range(levels):
            theirs = f"{half}.{way}.{level if way == 'down' else levels - 1 - level}"
            ours = f"{half}.{way}_blocks.{level}"
            yield f"{theirs}.{way}sample", f"{ours}.{way}samplers.0"
            for place in range(config["layers_per_block"] + 1):
                yield from _block(f"{theirs}.block.{place}", f"{ours}.resnets.{place}", _VAE_RESNET)


def _causal_vae(config: Config) -> _Pairs:
    for half, way in (("encoder", "down"), ("decoder", "up")):
        yield from _block(half, half, {"conv1": "conv_in", "head.0": "norm_out"})
        yield f"{half}.head.2", f"{half}.conv_out"
        for place, ours in enumerate(("resnets.0", "attentions.0", "resnets.1")):
            yield from _block(f"{half}.middle.{place}", f"{half}.mid_block.{ours}", _CAUSAL_RESNET)
        resnets = config["num_res_blocks"] + (1 if way == "up" else 0)
        for level in range(len(config["dim_mult"])):
            for place in range(resnets + 1):
                number, is_resnet = level * (resnets + 1) + place, place < resnets
                if config.get("is_residual"):
                    theirs = f"{level}.{way}samples.{place}"
                    ours = f"{level}.resnets.{place}" if is_resnet else f"{level}.{way}sampler"
                elif way == "up":
                    theirs = str(number)
                    ours = f"{level}.resnets.{place}" if is_resnet else f"{level}.upsamplers.0"
                else:
                    theirs = ours = str(number)
                theirs, ours = f"{half}.{way}samples.{theirs}", f"{half}.{way}_blocks.{ours}"
                yield from _block(theirs, ours, _CAUSAL_RESNET)


NUMBERINGS: dict[str, Callable[[Config], _Pairs]] = {
    "unet": _unet,
    "vae": _vae,
    "causal_vae": _causal_vae,
}
