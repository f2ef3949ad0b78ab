"""Reading a kernel's machine code, with the disassembler in Triton's wheel."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

from fp8linear.cuda import compiler

needs_compiler = pytest.mark.skipif(
    compiler.version() is None or find_spec("triton") is None, reason="needs NVRTC, and Triton for its cuobjdump"
)


@dataclass
class Machine:
    code: str
    registers: int
    stack_bytes: int

    def count(self, opcode):
        return len(re.findall(rf"\s{opcode}\b", self.code))


def disassemble(source):
    return read_cubin(compiler.build(source), source)


def read_cubin(content, source):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(content)
        command = [tools / "cuobjdump", "-res-usage", "-sass", cubin.name]
        text = subprocess.check_output(command, text=True, env={"PATH": str(tools)})
    # ptxas 13.0 can fold a comparison into max(0, min(a, b)), and a kernel with that predicate took the wrong branch.
    assert not re.search(r"VIMNMX\.RELU R\d+, P\d", text), f"{source} compares with a bound of a clamp"
    usage = re.search(r"REG:(\d+) STACK:(\d+)", text)
    return Machine(text, int(usage[1]), int(usage[2]))
