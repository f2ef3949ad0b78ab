"""Hopper's kernel with swapped operands, element by element against FP64."""

import re

import pytest
import torch

import fp8linear as fl
from fp8linear import ops
from fp8linear.cuda import compiler
from fp8linear.kernels.layout import Layout
from fp8linear.kernels.problem import Signature
from fp8linear.kernels.sm90.configs import SWAPPED_CONFIGS, Swapped
from fp8linear.paths import PATHS
from fp8linear.quant.schemes import CHANNEL, FP8_BLOCK, INT8_ROTATED, MXFP8

from ..support.chips import describe_card, on_each_machine, use_path
from ..support.oracle import assert_gemm, uneven
from ..support.sass import disassemble_all, needs_compiler
from ..support.simulator import Simulator

BF16, F16 = torch.bfloat16, torch.float16
CASES = [  # with the config that the simulator runs; a GPU runs them all
    ("hopper", "fp8-block", (1, 128), 0, F16, Swapped(224, 2, 2, 2)),
    ("hopper", "fp8-block", (128, 128), 8, BF16, Swapped(144, 2, 2, 2)),
    ("hopper", "int8-rotated", (1, 128), 0, BF16, Swapped(48, 1, 4, 1, 2)),
    ("hopper", "int8-rotated", "channel", 0, F16, Swapped(176, 2, 2, 2)),
    ("hopper", "fp8-block", "channel", 0, BF16, Swapped(64, 3)),
    ("weight-only", "mxfp8", None, 0, BF16, Swapped(48)),
    ("weight-only", "fp8-block", (128, 128), 0, BF16, Swapped(192, 2, 2, 2)),
    ("weight-only", "fp8-block", (128, 128), 16, F16, Swapped(32, 3)),
    ("weight-only", "int8-block", "channel", 0, F16, Swapped(64)),
]


@on_each_machine
@pytest.mark.parametrize(("name", "scheme", "block", "first_row", "dtype", "simulated"), CASES, ids=str)
def test_whole_and_split_tiles_with_ragged_edges(monkeypatch, device, name, scheme, block, first_row, dtype, simulated):
    """The simulated card has four SMs, so five or six tiles make a whole wave and a split one."""
    use_path(monkeypatch, device, name)
    if device == "cpu":
        Simulator(monkeypatch, (9, 0))
    shapes = [(5 * simulated.tile[1] - 56, 520)] if device == "cpu" else [(584, 2344), (18_008, 648)]
    for n, k in shapes:
        weight = fl.quantize(uneven(first_row + n, k, device), scheme, block=block).rows(first_row, first_row + n)
        codes, scales, layout = ops.pack(weight := PATHS[name].adapt(weight))
        bias = uneven(1, n, device, dtype)[0]
        gemm = PATHS[name].bind(layout, Signature(dtype, dtype, dtype), codes.device)
        configs = [simulated] if device == "cpu" else list(filter(gemm.routes[-1].accepts, SWAPPED_CONFIGS))
        assert configs
        if device == "cuda":
            compiler.build_all(source for config in configs for source in gemm.forced(config).sources())
        for config in configs:
            for m in (
                max(33, config.block_m - 3),
                *[2 * config.block_m + 5] * (device == "cuda" or config.multicast > 1),
            ):
                x = uneven(m, k, device, dtype)
                assert_gemm(gemm.forced(config), x, weight, (codes, scales), bias, name, config)


def writes_to_operands_in_flight(loop):
    """A wgmma reads its operand's four registers until a wait has covered its group. Two turns of the loop count."""
    groups, open_group = [], set()
    for line in 2 * loop:
        text = re.sub(r"^@\S+ ", "", line.text)
        if wait := re.match(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", text):
            groups = groups[max(0, len(groups) - int(wait[1])) :]
        elif wgmma := re.match(r"HGMMA\S* R\d+, R(\d+)", text):
            open_group |= set(range(int(wgmma[1]), int(wgmma[1]) + 4))
            if "gsb0" in text:
                groups, open_group = [*groups, open_group], set()
        elif (write := re.match(r"\S+ (?:P\d, )?R(\d+)", text)) and int(write[1]) in open_group.union(*groups):
            yield text


@needs_compiler
@pytest.mark.parametrize(
    ("name", "scheme", "block"),
    [
        ("hopper", FP8_BLOCK, (1, 128)),
        ("hopper", FP8_BLOCK, CHANNEL),
        ("hopper", INT8_ROTATED, (1, 128)),
        ("hopper", INT8_ROTATED, CHANNEL),
        ("weight-only", FP8_BLOCK, (128, 128)),
        ("weight-only", MXFP8, (1, 32)),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_wgmmas_overlap_and_nothing_spills(monkeypatch, sample, name, scheme, block):
    describe_card(monkeypatch, (9, 0), 132)
    layout = Layout(name, scheme, 4096, 4096, block)
    route = PATHS[name].bind(layout, Signature(BF16, BF16, BF16), torch.device("cuda", 0)).routes[-1]
    accepted = list(filter(route.accepts, SWAPPED_CONFIGS))
    configs = list(dict.fromkeys([max(accepted, key=lambda config: config.block_m), *sample(accepted)]))
    machines = disassemble_all([route.kernel(config).source for config in configs]).values()
    for config, machine in zip(configs, machines, strict=True):
        (loop,) = machine.loops_with("[QHI]GMMA")
        assert sum("DEPBAR.LE gsb0, 0x0" in line.text for line in loop) <= 2, f"{config} is serialised"
        assert not list(writes_to_operands_in_flight(loop)), config
        assert machine.stack_bytes == machine.count("(ATOMG?|REDG?)") == 0, config
        assert machine.registers * config.threads * config.blocks_per_sm <= 65536, config
