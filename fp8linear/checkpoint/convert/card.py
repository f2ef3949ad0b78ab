"""The converted model's card: where it came from, how it was made and how to load it, above the source's own text.

People upload it, so a local folder appears by its name alone.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...version import __version__
from ..folder import files
from ..folder.model_files import sealed
from ..folder.sources import is_hub_id
from .advice import Advice

# Results of evaluations, the source's own ancestry and its settings for hosting are not true of the new weights.
_STILL_TRUE = re.compile(r"licen[cs]e.*|extra_gated_.*|language|datasets|pipeline_tag|library_name|tags")
_OF_OTHER_FILES = re.compile(
    r"onnx|gguf|ggml|openvino|coreml|tflite|mlx|transformers\.js|tf|jax|rust|awq|gptq|exl\d|bitsandbytes|torchao|quark"
    r"|compressed-tensors|llm-?compressor|modelopt|quantized|(mx|nv)?(fp|bf|int)\d+(-\w+|linear)?|\d+-?bits?|w\d+a\d+",
    re.IGNORECASE,
)
_HERE = Path("MODEL")


@dataclass(frozen=True)
class Origin:
    source: files.Source
    adapter: files.Source | None
    scheme: str
    is_quantized: bool
    options: Mapping[str, str | bool | Sequence[str] | None]  # the command's others, by their names

    def command(self) -> str:
        words = ["fp8linear", "convert", _public_name(self.source), str(_HERE), "--scheme", self.scheme]
        for option, value in {"adapter": self.adapter and _public_name(self.adapter), **self.options}.items():
            if value is True:
                words.append(f"--{option}")
            elif value:
                words += [
                    word for each in ([value] if isinstance(value, str) else value) for word in (f"--{option}", each)
                ]
        return shlex.join(words)


def write_card(file: Path, origin: Origin, advice: Advice) -> list[str]:
    """Rewrite the source's card in place, if it was copied to `file`. Returns warnings."""
    from huggingface_hub import ModelCard, ModelCardData

    theirs = file.read_bytes().decode("utf-8-sig", "surrogateescape") if file.exists() else ""
    facts, warnings = {}, []
    if theirs.lstrip().startswith("---"):
        try:
            card = ModelCard(theirs, ignore_metadata_errors=True)
            facts, theirs = _still_true(vars(card.data)), card.text
        except Exception as error:  # YAML's errors, and those of fields of the wrong type
            cure = f"add the licence to the new {file.name}"
            warnings.append(f"The source's card has metadata that cannot be read ({files.first_line(error)}); {cure}.")
    tags = [tag for tag in _as_list(facts.get("tags", [])) if not _OF_OTHER_FILES.fullmatch(tag)]
    facts["tags"] = [*tags, *(["fp8linear", origin.scheme, "8-bit"] if origin.is_quantized else [])] or None
    if is_hub_id(origin.source):
        relation = "finetune" if origin.adapter else "quantized" if origin.is_quantized else None
        facts |= {"base_model": origin.source, "base_model_relation": relation}
    text = f"---\n{ModelCardData(**facts).to_yaml()}\n---\n\n{_introduction(origin, advice)}"
    if theirs.strip():
        text += f"\n---\n\nThe rest is the source's own card. Its figures describe the source.\n\n{theirs}"
    file.write_bytes(sealed(text.encode(errors="surrogateescape")))
    return warnings


def _introduction(origin: Origin, advice: Advice) -> str:
    name = _public_name(origin.source)
    merged = f" with the adapter `{_public_name(origin.adapter)}` merged in," if origin.adapter else ""
    code = "\n".join(advice.load_code(_HERE))
    imports = "".join(f"import {each}\n" for each in ("accelerate", "diffusers", "fp8linear") if f"{each}." in code)
    serve = advice.serve_command(_HERE)
    parts = [
        f"# {name.rpartition('/')[2]} in {origin.scheme}",
        f"This is `{name}`,{merged} converted by fp8linear {__version__}. The source's licence applies.",
        f"```sh\n{origin.command()}\n```",
        f"## Loading\n\n`{_HERE}` stands for this model's folder or Hub id.",
        serve and f"```sh\n{serve}\n```",
        f"```python\n{imports}\n{code}\n```",
        "\n".join(f"- {warning}" for warning in advice.warnings),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _still_true(facts: dict[str, Any]) -> dict[str, Any]:
    """Only texts and flat lists of distinct texts are kept, since YAML's aliases can unfold without bound."""
    kept = {key: value for key, value in facts.items() if _STILL_TRUE.fullmatch(key)}
    return {
        key: value if isinstance(value, str) else texts for key, value in kept.items() if (texts := _as_list(value))
    }


def _as_list(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return list(dict.fromkeys(each for each in values if isinstance(each, str)))


def _public_name(source: files.Source) -> str:
    return str(source) if is_hub_id(source) else files.expand(source).resolve().name
