"""What the docs refer to exists: pages, anchors, files and Python names. cli/test_manual.py runs their examples."""

import ast
import inspect
import math
import pkgutil
import re

import pytest
import torch

import fp8linear as fl
from fp8linear.serving.options import Options

from .support.docs import PAGES, ROOT, prose

README, API = ROOT / "README.md", ROOT / "docs/api.md"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, source):
    file, _, anchor = link.partition("#")
    target = source.parent / file if file else source
    return not target.exists() or (anchor and anchor not in anchors(target))


def test_the_readme_lists_every_page():
    listed = re.findall(r"(?m)^\| \[[^]]+\]\((docs/[^)]+)\)", prose(README))
    assert sorted(ROOT / name for name in listed) == PAGES[1:]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if is_broken(link, page)] == []


def test_the_pages_that_code_names_exist():
    folders = "fp8linear", "csrc", "benchmarks", "examples", "tests"
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    texts = {file: file.read_text(encoding="utf-8") for file in files if file.suffix in (".py", ".cu", ".cuh")}
    texts |= {file: file.read_text() for file in (ROOT / "Makefile", ROOT / "examples/Dockerfile")}
    named = [(file, link) for file, text in texts.items() for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", text)]
    assert named
    assert [(file, link) for file, link in named if is_broken(link, README)] == []


def test_the_messages_that_troubleshooting_quotes_are_ours():
    nodes = (node for file in (ROOT / "fp8linear").rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = prose(ROOT / "docs/troubleshooting.md").partition("## Run doctor")[0]
    symptoms = re.findall(r"(?m)^\| (.*?) \|", tables)
    quoted = [words for cell in symptoms for words in re.findall(r"`([^`]+)`", cell) if " " in words]
    from_vllm = {"Unknown quantization method: fp8linear", "Failed to infer device type"}
    made_of_parts = {"cannot use vLLM", "on path reference"}
    assert {words for words in quoted if words not in said} == from_vllm | made_of_parts


def test_every_public_name_and_engine_option_is_described():
    assert {*fl.__all__} - {*re.findall(r"(?:fl|fp8linear)\.(\w+)", prose(API))} == set()
    assert {*Options.model_fields} - {*re.findall(r"(?m)^\| `(\w+)`", prose(ROOT / "docs/vllm.md"))} == set()


@pytest.mark.parametrize(("name", "arguments"), re.findall(r"`(?:fl|fp8linear)\.([\w.]+)(\(.*?\))`", prose(API)))
def test_a_signature_in_the_reference_binds_and_has_the_true_defaults(name, arguments):
    signature = inspect.signature(pkgutil.resolve_name(f"fp8linear.{name}"))
    call = ast.parse(f"f{arguments}", mode="eval").body
    defaults = {each.arg: eval(ast.unparse(each.value), {"torch": torch, "inf": math.inf}) for each in call.keywords}
    signature.bind(*call.args, **defaults)
    assert defaults == {key: signature.parameters[key].default for key in defaults}
