"""The layers whose `.weight` a model's own code reads once it has loaded. Packed bytes would be of no use to it.

Code that reads a weight only under some condition has a choice, and engines make that choice by the layer's method,
as in "if the layer is unquantized". Code that reads it on every call has none, so that layer must stay in 16 bits.
"""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from torch import nn

_BEFORE_PACKING = re.compile(r"__init__$|_?load_|.*weight_loader|_?init_weights$")
_STILL_TRUE = re.compile(r"device|is_meta|is_cuda|weight_loader|new_\w+")
"""The attributes that a packed weight has in common with the one that it replaces."""


def weights_read(
    model: nn.Module, layers: Collection[nn.Module], guarded: Collection[str] = ()
) -> dict[nn.Module, str]:
    """Those of `layers` that the model reads, each with the method that does. `guarded` names methods to pass over."""
    found = {}
    for module in model.modules():
        kind: type = type(module)
        for method, path, is_exact in _reads_of(kind):
            if method.rpartition(".")[2] not in guarded:
                for name, layer in module.named_modules():
                    if layer in layers and (name == path or (not is_exact and name.endswith(f".{path}"))):
                        found[layer] = method
    return found


@cache
def _reads_of(kind: type) -> list[tuple[str, str, bool]]:
    """The method, the attributes that lead it to a layer, and whether they start at the module itself."""
    reads = []
    seen: set[str] = set()
    for base in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        for name, method in _methods(base.__module__).get(base.__name__, {}).items():
            if name not in seen and not _BEFORE_PACKING.match(name):
                reads += [(f"{base.__name__}.{name}", *read) for read in _block_reads(method.body)]
        seen |= vars(base).keys()
    return reads


@cache
def _methods(module: str) -> dict[str, dict[str, ast.FunctionDef]]:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    source = Path(file).read_bytes() if file.endswith(".py") else b""
    classes = ast.parse(source).body if b".weight" in source else []
    return {
        kind.name: {node.name: node for node in kind.body if isinstance(node, ast.FunctionDef)}
        for kind in classes
        if isinstance(kind, ast.ClassDef)
    }


def _block_reads(statements: list[ast.stmt]) -> Iterator[tuple[str, bool]]:
    for statement in statements:
        yield from _reads(statement)
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):  # what follows may not run
            return


def _reads(node: ast.AST) -> Iterator[tuple[str, bool]]:
    if isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.Compare | ast.Try | ast.Match | ast.FunctionDef):
        return
    if isinstance(node, ast.Attribute):
        if _STILL_TRUE.fullmatch(node.attr):
            return
        if node.attr == "weight" and isinstance(node.ctx, ast.Load):
            names: list[str] = []
            owner = node.value
            while isinstance(owner, ast.Attribute):
                names, owner = [owner.attr, *names], owner.value
            if names:
                yield ".".join(names), isinstance(owner, ast.Name) and owner.id == "self"
            return
    for child in ast.iter_child_nodes(node):
        yield from _reads(child)
