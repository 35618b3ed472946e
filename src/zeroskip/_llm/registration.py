"""Has transformers learn of packed folders as soon as it loads its quantizers, without importing it."""

import importlib
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

QUANT_METHOD = "zeroskip"

_REGISTRY = "transformers.quantizers"


def register_with_transformers() -> None:
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _RegistryFinder())


def _register() -> None:
    with suppress(ImportError):  # A release with no registry must still import.
        importlib.import_module("zeroskip._llm.quantizer")


class _RegistryFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _RegistryFinder))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _REGISTRY:  # An archive has one loader for all its modules.
                    _register()

            spec.loader.exec_module = execute_and_register
        return spec
