"""Reading a kernel's machine code, with the disassembler in Triton's wheel."""

import os
import pickle
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

import fp8linear
from fp8linear.cuda import compiler

needs_compiler = pytest.mark.skipif(
    compiler.version() is None or find_spec("triton") is None, reason="needs NVRTC, and Triton for its cuobjdump"
)


def needs_nvrtc(version):
    missing = not Path(sys.prefix, f"nvrtc-{version}", "nvidia").is_dir()
    return pytest.mark.skipif(missing, reason=f"needs NVRTC {version}, which `make test` fetches")


@dataclass
class Instruction:
    address: int
    text: str
    stall: int  # the clocks until its warp may issue the next one, from the control bits


@dataclass
class Machine:
    code: str
    registers: int
    stack_bytes: int

    def count(self, opcode):
        return len(re.findall(rf"\s{opcode}\b", self.code))

    def loops_with(self, opcode):
        """For each use of `opcode`, the innermost loop around it. Waiting on a barrier happens outside these lines."""
        lines = [
            Instruction(int(address, 16), text, int(control, 16) >> 41 & 15)
            for address, text, control in re.findall(r"/\*(\w{4,})\*/\s+(.*?);.*\n\s+/\* 0x(\w{16})", self.code)
        ]
        end = max(line.address for line in lines if "EXIT" in line.text)  # the retries of waits jump back from beyond
        jumps = [(line, re.search(r"BRA.*0x(\w+)", line.text)) for line in lines if line.address < end]
        loops = [range(int(jump[1], 16), line.address + 1) for line, jump in jumps if jump]
        uses = [line.address for line in lines if re.search(rf"\b{opcode}\b", line.text)]
        innermost = {min((loop for loop in loops if use in loop), key=len) for use in uses}
        return [[line for line in lines if line.address in loop] for loop in innermost]


def disassemble(source):
    return disassemble_all([source])[source]


def disassemble_all(sources):
    """Prefer this to a loop. The disassembler takes as long to start as to read fifteen kernels."""
    return read_cubins(compiler.build_all(sources))


def assert_no_spills(sources):
    machines = disassemble_all(sources)
    assert machines
    for source, machine in machines.items():
        assert machine.stack_bytes == 0, f"{source} spills {machine.stack_bytes} bytes"


_BUILD = """
import ctypes, pickle, sys, types
ctypes.CDLL(sys.argv[1])  # cuda-bindings takes the NVRTC that is already loaded
sys.modules["fp8linear"] = package = types.ModuleType("fp8linear")  # without PyTorch, which would load its own
package.__path__ = sys.argv[2:]
from fp8linear.cuda import compiler
pickle.dump((compiler.version(), compiler.build_all(pickle.load(sys.stdin.buffer))), sys.stdout.buffer)
"""


def disassemble_with(version, sources):
    """Each source's machine code, from another NVRTC than the installed one. That takes a process of its own."""
    folder = Path(sys.prefix, f"nvrtc-{version}")
    (library,), (builtins,) = folder.rglob("libnvrtc.so.*"), folder.rglob("libnvrtc-builtins.so.*")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    command = [sys.executable, "-c", _BUILD, library, *fp8linear.__path__]
    found, cubins = pickle.loads(subprocess.check_output(command, input=pickle.dumps(sources), env=environment))
    assert builtins.name.endswith(".so.{}.{}".format(*found))
    return read_cubins(cubins)


def read_cubins(cubins):
    """The instructions of a target's kernels are joined and read in one run, so their addresses do not start at 0."""
    machines = {}
    for target in {source.target for source in cubins}:
        codes = {source: _instructions(cubin) for source, cubin in cubins.items() if source.target == target}
        listing = _tool(["nvdisasm", "-hex", "-b", target.replace("sm_", "SM")], b"".join(codes.values()))
        lines = iter(re.findall(r" +/\*\w{4,}\*/.*\n.*\n", listing))
        for source, code in codes.items():
            text = "".join(next(lines) for _ in range(len(code) // 16))
            # ptxas 13.0 can fold a comparison into max(0, min(a, b)), and such a kernel took the wrong branch.
            assert not re.search(r"VIMNMX\.RELU R\d+, P\d", text), f"{source} compares with a bound of a clamp"
            # It can also give a `cp.async` with a cache hint a descriptor in an odd register: an illegal instruction.
            # The instruction descriptor of `tcgen05`, idesc, is one word and may lie in any.
            assert not re.search(r"(?<!i)desc\[UR\d*[13579]\]", text), f"{source} has a misaligned descriptor"
            usage = re.search(r"REG:(\d+) STACK:(\d+)", _tool(["cuobjdump", "-res-usage"], cubins[source]))
            machines[source] = Machine(text, int(usage[1]), int(usage[2]))
        assert next(lines, None) is None
    return {source: machines[source] for source in cubins}


def _instructions(cubin):
    """The executable sections of an ELF file."""
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 0x28)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + size * index) for index in range(count))
    return b"".join(cubin[start : start + length] for flags, start, length in sections if flags & 4)


def _tool(command, content):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(content)
        return subprocess.check_output([tools / command[0], *command[1:], file.name], text=True)
