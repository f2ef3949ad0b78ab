"""The model card that `convert` writes."""

import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

from fp8linear.checkpoint.convert import convert
from fp8linear.cli import main

from .folders import content
from .test_locate import MODEL, hub  # noqa: F401

THEIRS = """---
license: other
license_name: tiny
language: [en, de]
base_model: someone/ancestor
tags: [chat, onnx, GGUF, 4-bit, fp16]
model-index:
- name: tiny
  results: []
---
# Tiny

It says “hello”.
"""


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original("llama"), tmp_path / "private" / "tiny")


def test_it_names_the_source_and_its_command_makes_the_same_model(hub, original, tmp_path, monkeypatch):  # noqa: F811
    hub.branches["main"] = content(original("llama")) | {"README.md": THEIRS.replace("\n", "\r\n").encode("utf-8-sig")}
    dest = convert(MODEL, tmp_path / "out", "int8-rotated", block="channel", ignore="re:.*o_proj", search=False).dest
    card = ModelCard.load(dest / "README.md")
    assert card.data.to_dict() == {
        "base_model": MODEL,
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "tiny",
        "language": ["en", "de"],
        "tags": ["chat", "fp8linear", "int8-rotated", "8-bit"],
    }
    assert card.text.splitlines()[-5:-2] == THEIRS.splitlines()[-3:]
    assert "vllm serve MODEL --quantization fp8linear" in card.text

    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(card.text.split("```sh\n")[1].partition("\n")[0])[1:])
    made, again = (content(folder) for folder in (dest, tmp_path / "MODEL"))
    assert all(made[name] == again[name] for name in ("README.md", "config.json", "model.safetensors"))
    exec(card.text.split("```python\n")[1].partition("```")[0], names := {})
    assert names["model"].model.layers[0].mlp.up_proj.scheme.name == "int8-rotated"


def test_a_local_source_shows_no_path_and_claims_no_ancestor(source, tmp_path):
    (source / "README.md").write_text(THEIRS)
    quantized = convert(source, tmp_path / "out", search=False).dest
    card = ModelCard.load(convert(quantized, tmp_path / "back", "bf16").dest / "README.md")
    assert (card.data.base_model, card.data.license, card.data.tags) == (None, "other", ["chat"])
    assert "fp8linear convert tiny MODEL" in card.text
    assert "private" not in card.content


def test_an_earlier_card_is_replaced_unless_someone_has_edited_it(source, tmp_path):
    card = convert(source, tmp_path / "out", "mxfp8").dest / "README.md"
    assert convert(source, card.parent, "int8-block", force=True).renamed_files == {}
    card.write_text(edited := card.read_text().replace("Loading", "How to load"))
    assert convert(source, card.parent, "mxfp8", force=True).renamed_files == {"README.md": "README.md.kept"}
    assert card.with_name("README.md.kept").read_text() == edited


BOMB = "a: &a [x, x]\n" + "".join(
    f"k{n}: &k{n} [*{f'k{n - 1}' if n else 'a'}, *{f'k{n - 1}' if n else 'a'}]\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("theirs", "is_read"),
    [
        (b"caf\xe9", True),
        (b"---\nlicense: [\n---\ntext", False),
        (f"---\n{BOMB}language: *k59\n---\ntext".encode(), True),
    ],
    ids=["Latin-1", "bad YAML", "aliases"],
)
def test_an_odd_card_keeps_its_text(source, tmp_path, theirs, is_read):
    (source / "README.md").write_bytes(theirs)
    result = convert(source, tmp_path / "out", search=False)
    assert (theirs[-4:] if is_read else theirs) + b"\n<!--" in (result.dest / "README.md").read_bytes()
    assert any("cannot be read" in warning for warning in result.warnings) != is_read
