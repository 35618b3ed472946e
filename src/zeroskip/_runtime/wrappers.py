"""The modules that PyTorch puts around a user's own, to compile, shard or checkpoint it."""

from torch import nn

_INNER = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def inside_wrappers(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return inside_wrappers(module.module)
    inner = next((module._modules[name] for name in _INNER if name in module._modules), None)
    return module if inner is None else inside_wrappers(inner)


def has_compiled_part(model: nn.Module) -> bool:
    return any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())
