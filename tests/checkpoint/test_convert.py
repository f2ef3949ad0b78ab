"""What the converter quantizes, what it leaves, and what it says."""

import json
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.convert.search import quantize_searched
from fp8linear.checkpoint.folder.shards import ShardWriter, Spec
from fp8linear.checkpoint.read.reader import open_checkpoint

from .models import distance, read_config, read_tensors, same_bits, write_checkpoint


def random(*shape):
    return torch.randn(shape).bfloat16()


def run(tmp_path, tensors, scheme="fp8-block", **options):
    result = convert(write_checkpoint(tmp_path / "in", tensors), tmp_path / "out", scheme, device="cpu", **options)
    return result, read_tensors(tmp_path / "out")


def quantized(tensors):
    return {name.removesuffix(".weight") for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn}


@given(n=st.integers(1, 200), k=st.integers(1, 300), exponent=st.integers(-60, 60), seed=st.integers(0, 99))
def test_the_search_finds_the_best_of_its_candidates(n, k, exponent, seed):
    weight = (torch.randn(n, k, generator=torch.Generator().manual_seed(seed)) ** 3).bfloat16().float()
    found = quantize_searched(weight * 2.0**exponent).dequantize()[-((n - 1) % 128 + 1) :, :128] * 2.0**-exponent
    block = weight[-((n - 1) % 128 + 1) :, :128]
    scales = torch.exp2(torch.arange(0, 256, 8) / 256)
    scales *= torch.exp2(torch.ceil(torch.log2(block.abs().max() / 448 / scales)))

    def cost(values):
        return float(((values - block).double().square() * block.abs()).sum())

    assert cost(found) <= 1.001 * min(cost((block / s).to(torch.float8_e4m3fn).float() * s) for s in scales) + 1e-12


def test_the_search_beats_plain_scales_on_heavy_tails():
    weight = (torch.randn(256, 256) ** 3).bfloat16()
    searched, plain = quantize_searched(weight), fl.quantize(weight, "fp8-block")
    assert distance(searched.dequantize(), weight) < 0.98 * distance(plain.dequantize(), weight)


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "mxfp8"])
@pytest.mark.parametrize("largest", [1.0, 1e-38, 3e38])
def test_zeros_and_extremes_come_back_finite(tmp_path, scheme, largest):
    weight = torch.zeros(256, 256)
    weight[0, 0] = largest
    run(tmp_path, {"proj.weight": weight}, scheme)
    values = open_checkpoint(tmp_path / "out").weights["proj.weight"].read().dequantize()
    assert values.flatten()[1:].eq(0).all()
    assert float(values[0, 0]) == pytest.approx(largest, rel=0.07, abs=1e-30)


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-block", "mxfp8"])
def test_strips_add_up_to_the_whole_matrix(tmp_path, scheme):
    weight = random(700, 1100)
    result, _ = run(tmp_path, {"proj.weight": weight}, scheme, search=False)
    stored = open_checkpoint(tmp_path / "out").weights["proj.weight"].read().dequantize()
    assert torch.equal(stored, fl.quantize(weight, scheme).dequantize())
    assert result.errors["proj"] == pytest.approx(distance(stored, weight), rel=1e-3)


def test_ignore_matches_whole_parts_of_names(tmp_path):
    left = ["model.layers.0.mlp.gate", "model.layers.1.mlp.down_proj", "model.layers.2.linear_attn.in_proj_qkv"]
    done = ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.gate_up_proj", "model.layers.10.mlp.down_proj"]
    tensors = {f"{name}.weight": random(128, 128) for name in left + done}
    _, written = run(tmp_path, tensors, ignore=["mlp.gate", "layers.1", "linear_attn.in_proj_qkv"])
    assert quantized(written) == set(done)
    config = read_config(tmp_path / "out")["quantization_config"]
    assert config["ignored_layers"] == config["modules_to_not_convert"] == ["lm_head", *left]


@pytest.mark.parametrize("pattern", ["re:.*down_proj$", "*.down_*", "mlp.down_proj.weight"])
def test_ignore_takes_the_patterns_of_other_tools(tmp_path, pattern):
    tensors = {f"model.mlp.{name}.weight": random(128, 128) for name in ("up_proj", "down_proj")}
    assert quantized(run(tmp_path, tensors, ignore=[pattern, "lm_head"])[1]) == {"model.mlp.up_proj"}


def test_heads_routers_and_embeddings_are_known_by_many_names(tmp_path):
    left = ["output", "embed_out", "pooler.dense", "mlp.gate.wg", "mlp.router.layer", "shared", "tok_embeddings"]
    done = ["layer.0.output.dense", "mlp.gate_proj", "supervision.mlp.fc1"]
    assert quantized(run(tmp_path, {f"{name}.weight": random(8, 8) for name in left + done})[1]) == set(done)


def test_ignoring_half_of_a_fused_layer_warns(tmp_path):
    tensors = {f"attn.{name}_proj.weight": random(128, 128) for name in "qkv"}
    result, _ = run(tmp_path, tensors, ignore="k_proj")
    assert any("attn.k_proj" in warning and "fused" in warning for warning in result.warnings)


def test_ignoring_one_expert_leaves_its_whole_block(original, tmp_path):
    convert(original("qwen3-moe"), tmp_path / "out", ignore="layers.0.mlp.experts.1", device="cpu")
    blocks = [layer.mlp.experts for layer in fl.load_model(tmp_path / "out", device="cpu").model.layers]
    assert [isinstance(block, fl.QuantExperts) for block in blocks] == [False, True]


@pytest.mark.parametrize("tower", ["visual", "model.visual", "vision_tower"])
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp8"])
def test_a_vision_tower_is_left_alone(tmp_path, tower, scheme):
    name = f"{tower}.blocks.0.attn.proj"
    tensors = {f"{name}.weight": random(128, 128), "model.layers.0.mlp.down_proj.weight": random(128, 128)}
    _, written = run(tmp_path, tensors, scheme)
    assert quantized(written) == {"model.layers.0.mlp.down_proj"}
    assert torch.equal(written[f"{name}.weight"], tensors[f"{name}.weight"])
    dialect = open_checkpoint(tmp_path / "out").dialect
    assert dialect.ignores(name)
    assert dialect.ignores(f"model.{name}")


def test_fused_experts_are_quantized_and_both_gates_are_not(tmp_path):
    gates = {"mlp.gate.weight": random(4, 256), "mlp.shared_expert_gate.weight": random(1, 256)}
    experts, strange = random(4, 384, 256), random(4, 384, 256)
    result, written = run(tmp_path, gates | {"mlp.experts.gate_up_proj": experts, "mlp.experts.strange": strange})
    assert same_bits({name: written[name] for name in gates}, gates)
    stored = open_checkpoint(tmp_path / "out").weights["mlp.experts.gate_up_proj"]
    assert all(distance(stored.read(expert).dequantize(), experts[expert]) < 0.03 for expert in range(4))
    assert (result.converted_bytes, result.source_bytes) == (experts.nbytes, 2 * experts.nbytes + 5 * 256 * 2)
    assert any("mlp.experts.strange" in warning and "NOT quantized" in warning for warning in result.warnings)


def test_ragged_layers_warn_or_are_left_with_their_fused_siblings(tmp_path):
    shapes = {"q_proj": (256, 128), "k_proj": (64, 128), "v_proj": (64, 128), "o_proj": (128, 256)}
    tensors = {f"attn.{name}.weight": random(*shape) for name, shape in shapes.items()}
    result, written = run(tmp_path, tensors)
    assert len(quantized(written)) == 4
    (warning,) = result.warnings
    assert all(word in warning for word in ("attn.k_proj and 1 more", "may refuse", "--block channel"))
    result, written = run(tmp_path, tensors, aligned_only=True, force=True)
    assert quantized(written) == {"attn.o_proj"}
    assert not result.warnings


def test_int8_says_who_reads_it(original, tmp_path):
    result = convert(original("qwen3-moe"), tmp_path / "out", "int8-block", device="cpu")
    (warning,) = result.warnings
    assert "No stock engine reads fp8linear_mixed" in warning


def test_mxfp8_experts_say_who_cannot_read_them(original, tmp_path):
    (warning,) = convert(original("qwen3-moe"), tmp_path / "out", "mxfp8", device="cpu").warnings
    assert "stock transformers cannot read these, and will refuse" in warning


def test_other_tensors_and_side_files_arrive_unchanged(tmp_path):
    others = {
        "conv.weight": random(8, 4, 3),
        "norm.weight": torch.tensor([1.0, torch.nan]),
        "position_ids": torch.arange(6)[None],
        "temperature": torch.tensor(2.0),
        "nothing": torch.empty(0, 3),
    }
    source = write_checkpoint(tmp_path / "in", others | {"proj.weight": random(128, 128)})
    side = {"tokenizer.json": b"{}\r\n", "modeling.py": b"raise SystemExit", "1_Pooling/config.json": b"\xef\xbb\xbf{}"}
    for name, content in (side | {"pytorch_model.bin": b"old", ".git/HEAD": b"main"}).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    result = convert(source, tmp_path / "out", device="cpu")
    written = read_tensors(tmp_path / "out")
    assert same_bits({name: written[name] for name in others}, others)
    assert {name: (tmp_path / "out" / name).read_bytes() for name in side} == side
    assert result.skipped_files == [".git/", "pytorch_model.bin"]
    assert not (tmp_path / "out" / ".git").exists()
    assert result.warnings == ["norm.weight holds NaN, and was copied as it is."]


_PEAK = """
import re, sys, pathlib
from fp8linear.checkpoint.convert import convert
for source in sys.argv[1:]:
    convert(source, source + "-out", "int8-block", device="cpu", workers=1)  # several make the peak vary
    print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_size_of_a_file(tmp_path):
    matrix = random(1024, 2048)
    for count in (16, 64):
        (folder := tmp_path / str(count)).mkdir()
        (folder / "config.json").write_text(json.dumps({}))
        specs = {f"layers.{layer}.proj.weight": Spec(matrix.dtype, (1024, 2048)) for layer in range(count)}
        with (folder / "model.safetensors").open("wb") as file:
            writer = ShardWriter(file, specs)
            for name in specs:
                writer.append(name, matrix)
    output = subprocess.check_output([sys.executable, "-c", _PEAK, tmp_path / "16", tmp_path / "64"])
    small, large = (1024 * int(kibibytes) for kibibytes in output.split())
    assert large - small < 48 * matrix.nbytes / 4  # holding the further outputs alone would take twice this


@pytest.mark.parametrize(
    ("inner", "scheme", "is_servable"), [(128, "fp8-block", True), (224, "fp8-block", False), (224, "mxfp8", True)]
)
def test_vllm_is_ruled_out_where_a_block_holds_both_gate_rows_and_up_rows(tmp_path, inner, scheme, is_servable):
    shapes = {"gate_up_proj": (2, 2 * inner, 128), "down_proj": (2, 128, inner)}
    tensors = {f"model.layers.0.mlp.experts.{name}": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    result, _ = run(tmp_path, tensors, scheme=scheme)
    assert any("both gate rows and up rows" in warning for warning in result.warnings) != is_servable
