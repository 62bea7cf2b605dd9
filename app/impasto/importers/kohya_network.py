"""Imports the adapter of sd-scripts, musubi-tuner and LyCORIS: its kind, size and regularisers."""

from impasto.importers import models, shared
from impasto.importers.kohya_options import arguments
from impasto.importers.section import Section
from impasto.settings.adapter import MAX_RANK

_ALGORITHMS = {"lora": "lora", "locon": "lora", "loha": "loha", "lokr": "lokr"}
_LORAPLUS = "loraplus_lr_ratio", "loraplus_unet_lr_ratio", "loraplus_text_encoder_lr_ratio"


def put_network(args: Section) -> Section:
    """Choose the adapter that `network_module` names, and return its `network_args`."""
    module, network = args.text("network_module"), arguments(args, "network_args")
    is_lycoris, kind = "lycoris" in module, module.split(".")[-1].split("_")[0]
    put_adapter(args, network, network.text("algo", "lora") if is_lycoris else kind)
    if network.has("algo"):
        network.mark("carried", "", "algo")
    put_regularisers(args, network, is_lycoris)
    return network


def put_adapter(args: Section, network: Section, kind: str, key: str = "network_module") -> None:
    if (method := _ALGORITHMS.get(kind.lower())) is None:
        raise args.conversion.unsupported(f"an adapter of the kind {kind}")
    if args.flag("network_train_text_encoder_only"):
        raise args.conversion.unsupported("the text encoder alone")
    if method == "lora" and network.flag("dora_wd"):
        method = "dora"
        network.put("train.method", method, "dora_wd")
    args.put("train.method", method, key)
    if args.flag("dim_from_weights") and args.text("network_weights"):
        args.mark("carried", "Rank and alpha come from adapter.start.", "dim_from_weights")
        args.idle("network_dim", "network_alpha")
    else:
        args.copy("network_dim", "adapter.rank", 4)
        # In sd-scripts, an alpha of 0 means alpha = rank.
        alpha = args.number("network_alpha", 1) or args.whole("network_dim", 4)
        args.put("adapter.alpha", alpha, "network_alpha")
    shared.put_lokr_factor(network, "factor")
    args.copy_path("network_weights", "adapter.start")
    models.put_base_weights(args, "base_weights", "base_weights_multiplier")


def put_regularisers(args: Section, network: Section, is_lycoris: bool) -> None:
    """Choose dropout, max norm and LoRA+. Set the learning rates first."""
    conversion = args.conversion
    args.carry("scale_weight_norms", "adapter.max_norm", 0.0)
    network.carry("rank_dropout", "adapter.rank_dropout", 0.0)
    network.carry("module_dropout", "adapter.module_dropout", 0.0)
    if not network.number("rank_dropout"):
        network.idle("rank_dropout_scale")
    if conversion.method != "lokr" or conversion.value("adapter.rank", 0) >= MAX_RANK:
        network.idle("decompose_both")
    args.idle("network_dropout")
    network.idle("dropout", *_LORAPLUS)
    # LyCORIS has neither for LoHa and LoKr.
    if is_lycoris and conversion.method in ("loha", "lokr"):
        return
    holder, key = (network, "dropout") if network.has("dropout") else (args, "network_dropout")
    holder.carry(key, "adapter.dropout", 0.0)
    both, denoiser, text = _LORAPLUS
    ratio = network.number(denoiser) or network.number(both) or 1.0
    if ratio != 1:
        network.put("adapter.loraplus_ratio", ratio, denoiser, both)
    text_ratio = network.number(text) or network.number(both) or 1.0
    if text_ratio != ratio and conversion.value("train.text_learning_rate"):
        network.put("adapter.text_loraplus_ratio", text_ratio, text, both)
