"""What a model's source files do with its layers' weights, found before the model is built.

SGLang's models read weights in many places, often after testing only their type. So every mention counts, whatever
guards it, except in the files that we have checked.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

CHECKED = re.compile(
    r"(deepseek_v2|deepseek_nextn|gemma3_causal|glm4_moe|llama|mistral|qwen3|qwen3_5|dsa/dsa_indexer(_kpool)?"
    r"|deepseek_common/(utils|deepseek_weight_loader|attention_\w+(/\w+)?|amd/deepseek_v2_\w+))\.py"
)
"""These files read a weight only while one of SGLang's own methods holds it, or for the `UNCHECKED_SETTINGS`."""

UNCHECKED_SETTINGS = ("swiglu_limit", "index_topk")  # of a config that DeepSeek's code serves

GUARDED_READERS = ("forward_cpu",)
"""Methods that read a layer's weight, but run only for SGLang's own kernels."""

_WEIGHTS = re.compile(r"weight|w(13|2)_weight")
_NO_LINEAR_LAYER = re.compile(r"self|.*(norm|embed|head|conv).*")
_HANDLES_8_BITS = re.compile(r"(?i)fp8|float8|weight_scale|weight_block_size")
_FINDS_MODELS = re.compile("ModelRegistry|import_module")
_BUILDS_LAYERS = re.compile(r"(?<!class) \w*(Parallel|Replicated)Linear\(")


class Findings(NamedTuple):
    obstacle: str  # why no layer of the model can be ours, or nothing
    read: frozenset[str]  # the last parts of the names of the layers whose weights the code reads
    unused: frozenset[str]  # the attributes that it sets and never refers to again
    knows_one_scale_name: bool  # it may rename `weight_scale_inv` to `weight_scale`
    uses_deepseek: bool
    finds_models: bool  # by name, so that its imports do not show them

    def obstacle_for(self, hf_config: Any) -> str:
        text_config = hf_config.get_text_config()
        settings = [key for key in UNCHECKED_SETTINGS if self.uses_deepseek and getattr(text_config, key, None)]
        if self.finds_models and text_config is not hf_config:
            return "it finds its language model's code by name"
        return self.obstacle or (f"it has {settings[0]}" if settings else "")


def class_of(module: object) -> str:
    """Such as "llama.LlamaMLP". Several of SGLang's files have classes of one name."""
    return f"{type(module).__module__.removeprefix('sglang.srt.models.')}.{type(module).__name__}"


@cache
def study(model_class: type) -> Findings:
    files = _files_of(model_class)
    obstacles, read = [], set()
    for file in sorted(files):
        if not CHECKED.fullmatch(re.sub(".*/srt/(models|layers/attention)/", "", file.as_posix())):
            for text, layer in _mentions(file):
                if layer is None:
                    obstacles.append(f"{file.name} uses {text}")
                else:
                    read.add(layer)
    names, code = {file.name for file in files}, "".join(map(Path.read_text, files))
    return Findings(
        obstacle=next(iter(obstacles), ""),
        read=frozenset(read),
        unused=frozenset(re.findall(r"self\.(\w+) = ", code)) - {*re.findall(r"""[."'](\w+)\b(?! = )""", code)},
        knows_one_scale_name="llama.py" in names and "layers.moe" not in code,  # SGLang's own experts need the other
        uses_deepseek="deepseek_v2.py" in names,
        finds_models=bool(_FINDS_MODELS.search(code)),
    )


def _files_of(model_class: type) -> set[Path]:
    """Those of its own package, which is SGLang unless the model comes from a plugin, and of SGLang."""
    packages = {name: sys.modules[name] for name in ("sglang", model_class.__module__.partition(".")[0])}
    homes = tuple({Path(path).parent for package in packages.values() for path in getattr(package, "__path__", ())})
    waiting, files = [Path(inspect.getfile(model_class))], set[Path]()
    while waiting:
        if (file := waiting.pop()) not in files:
            files.add(file)
            waiting += _imports(file, homes)
    return files


@cache
def _imports(file: Path, homes: tuple[Path, ...]) -> list[Path]:
    """Those of a file's imports that are models' code, or that build linear layers."""
    paths = [
        home.joinpath(*(node.module or "").split("."), name)
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ImportFrom)
        for home in ([file.parents[node.level - 1]] if node.level else homes)
        for name in ("", *(each.name for each in node.names))
    ]
    files = filter(Path.is_file, (each for path in paths for each in (path.with_suffix(".py"), path / "__init__.py")))
    return [each for each in files if "/srt/models/" in each.as_posix() or _builds_layers(each)]


@cache
def _builds_layers(file: Path) -> bool:
    return bool(_BUILDS_LAYERS.search(file.read_text()))


def _mentions(file: Path) -> Iterator[tuple[str, str | None]]:
    """Each with the name of the layer whose weight it is, or None if it may concern any."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Attribute(owner, word) | ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(word)), *_]):
                if _WEIGHTS.fullmatch(word) and isinstance(owner, ast.Attribute):
                    yield ast.unparse(node), owner.attr
                elif _WEIGHTS.fullmatch(word) and not _NO_LINEAR_LAYER.fullmatch(ast.unparse(owner)):
                    yield ast.unparse(node), None
            case ast.Name(word) | ast.Constant(str(word)):
                pass
            case _:
                continue
        if " " not in word and _HANDLES_8_BITS.search(word):
            yield word, None
