"""Models of timm, which know their name and, in later releases, their arguments."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from zeroskip._extras import require
from zeroskip._io.libraries.arguments import check_plain, is_numeric, refused, with_tuples
from zeroskip._io.preprocessing import IMAGE_KEYS, fitted_to

_ARGUMENTS = (
    *("num_classes", "in_chans", "img_size", "global_pool", "output_stride", "features_only", "out_indices"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "attn_drop_rate", "proj_drop_rate", "pos_drop_rate"),
    *("patch_drop_rate", "act_layer", "norm_layer", "norm_eps", "bn_eps", "bn_momentum", "pad_type"),
    *("depth", "depths", "layers", "dims", "channels", "embed_dim", "num_heads", "mlp_ratio", "patch_size"),
    *("window_size", "stem_type", "stem_width", "avg_down", "head_hidden_size", "aux_logits", "qkv_bias"),
    *("qk_norm", "class_token", "reg_tokens", "no_embed_class", "fc_norm", "pre_norm", "init_values"),
    *("ls_init_value", "dynamic_img_size", "dynamic_img_pad", "strict_img_size", "exportable", "scriptable"),
)


def candidates(model: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """With the arguments that timm noted, and then with those that the model's attributes show."""
    timm, config = require("timm"), getattr(model, "pretrained_cfg", {})
    if (name := config.get("architecture")) is None:
        return
    if (tagged := f"{name}.{config.get('tag')}") in timm.list_pretrained(f"{name}.*"):
        name = tagged
    shown = {key: getattr(model, key, None) for key in ("num_classes", "in_chans")}
    noted = _allowed(shown | getattr(model, "_model_args", {}))
    labels = {"label_names": config["label_names"]} if config.get("label_names") else {}
    yield name, noted | labels
    pools = (each.pool_type for each in reversed(list(model.modules())) if hasattr(each, "pool_type"))
    pool = getattr(model, "global_pool", None)
    shown["global_pool"] = pool if isinstance(pool, str) else next(pools, None)
    if (more := noted | _allowed(shown | {"img_size": _image_size(model)})) != noted:
        yield name, more | labels


def build(name: str, arguments: dict[str, Any]) -> nn.Module:
    timm, labels = require("timm"), arguments.pop("label_names", None)
    architecture = name.partition(".")[0]
    is_known = timm.is_model(architecture) and not set(name) & set(":/")
    if not (is_known and timm.models.model_entrypoint(architecture).__module__.startswith("timm.")):
        raise refused("name", name, f"is not a model of timm {timm.__version__}")
    check_plain(arguments, _ARGUMENTS)
    model = timm.create_model(name, **{key: with_tuples(value) for key, value in arguments.items()})
    if labels:
        model.pretrained_cfg["label_names"] = labels
    return model


def preprocessing(model: Any) -> Any:
    if not getattr(model, "pretrained_cfg", None):
        return None
    settings = require("timm.data").resolve_model_data_config(model)
    size = _image_size(model) or getattr(model, "_model_args", {}).get("img_size")
    return fitted_to(model, {key: settings[key] for key in IMAGE_KEYS}, size)


def _image_size(model: nn.Module) -> Any:
    return getattr(getattr(model, "patch_embed", None), "img_size", None)


def _allowed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Whatever is left out shows when the two models are compared."""
    return {
        key: value
        for key, value in arguments.items()
        if key in _ARGUMENTS and value is not None and (isinstance(value, str) or is_numeric(value))
    }
