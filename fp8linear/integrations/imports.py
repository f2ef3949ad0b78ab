"""Running code when another library is imported, whether that happens before or after fp8linear is."""

import sys
import warnings
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[Any], object]


def when_imported(name: str, callback: Callback) -> None:
    """Call `callback` with the module `name`: now if it is imported, and otherwise as soon as it is."""
    if (module := sys.modules.get(name)) is not None:
        _call(callback, module)
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


def _call(callback: Callback, module: ModuleType) -> None:
    try:
        callback(module)
    except Exception as error:  # a version that we do not know must still import, since the user may not need us
        warnings.warn(
            f"fp8linear cannot attach to {module.__name__} ({error!r}), so load and save quantized models only with "
            "fp8linear's own functions; upgrade fp8linear",
            stacklevel=1,
        )


class _Finder(MetaPathFinder):
    """Finds one module as the finders after it do, and has `callback` follow the module's own code."""

    def __init__(self, name: str, callback: Callback) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.callback)
        return spec


class _Loader(Loader):
    def __init__(self, loader: Loader, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        _call(self._callback, sys.modules[module.__name__])
