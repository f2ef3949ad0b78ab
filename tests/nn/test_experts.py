"""`QuantExperts` from a checkpoint's tensors: results, gradients, compiling, moving and saving."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fp8linear as fl
from fp8linear.ops.functional import quantize_stack
from fp8linear.ops.packed_experts import pack_experts
from fp8linear.quant.quantized import stack
from fp8linear.quant.schemes import SCHEMES

from ..compatibility.common import digests, distance
from ..support.experts import BY_ROW, BY_TENSOR, assert_layer, random_experts, random_routing
from ..support.oracle import uneven

COUNT, HIDDEN = 4, 136
CLAMPED = fl.Activation("silu", limit=1.5, alpha=1.702, beta=1.0)

KINDS = [
    pytest.param({}, id="blocks"),
    pytest.param({"inner": 256}, id="whole blocks"),
    pytest.param({"inner": 96}, id="scales that fit either way"),
    pytest.param({"block": (1, 128)}, id="1x128"),
    pytest.param({"block": BY_ROW}, id="by row"),
    pytest.param({"block": BY_TENSOR}, id="by tensor"),
    pytest.param({"gated": False}, id="no gate"),
    pytest.param({"interleaved": True, "inner": 96}, id="interleaved"),
    *(pytest.param({"scheme": name}, id=name) for name in SCHEMES if name != "fp8-block"),
]


def stored(device="cpu", inner=140, **kind):
    return random_experts(COUNT, HIDDEN, inner, device, **kind)


def layer_of(weights, **options):
    tensors = weights.up.codes, weights.up.scales, weights.down.codes, weights.down.scales
    return fl.QuantExperts.from_quantized(
        *tensors, scheme=weights.up.scheme.name, interleaved=weights.interleaved, joint_blocks=False, **options
    )


def biased(weights, **options):
    up, down = (torch.randn(each.codes.shape[:2], device=each.codes.device) for each in (weights.up, weights.down))
    return layer_of(weights, gate_up_bias=nn.Parameter(up), down_bias=nn.Parameter(down), **options)


def batch(device="cpu", m=9, dtype=torch.bfloat16):
    return uneven(m, HIDDEN, device, dtype), *random_routing(m, COUNT, 2, device, torch.int64)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoints_tensors_are_used_exactly(device, path_of, kind):
    weights, given = stored(device, **kind), batch(device)
    experts = layer_of(weights, top_k=2)
    assert experts.path == path_of(kind.get("scheme", "fp8-block"))
    up, down, layout = pack_experts(weights)
    assert torch.equal(experts(*given), torch.ops.fp8linear.experts(*given, None, *up, *down, layout.key, "silu"))


def test_the_weights_are_held_once(device, path):
    weights = random_experts(COUNT, 256, 256, device)
    experts = layer_of(weights)
    experts.layers(), experts.state_dict()
    held = sum(tensor.nbytes for tensor in (*experts.buffers(), *experts.parameters()))
    assert held < 1.05 * (weights.up.codes.nbytes + weights.down.codes.nbytes)
    assert list(experts.modules()) == [experts]


def test_blocks_may_span_the_gate_and_the_up_projection():
    up, down = (fl.quantize(uneven(*shape, "cpu"), "fp8-block") for shape in ((192, HIDDEN), (HIDDEN, 96)))
    tensors = (tensor[None] for tensor in (up.codes, up.scales, down.codes, down.scales))
    experts = fl.QuantExperts.from_quantized(*tensors, joint_blocks=True)
    assert torch.equal(experts.up[0].dequantize(), up.dequantize())


@pytest.mark.parametrize(("inner", "is_ambiguous"), [(64, False), (65, True), (128, False), (192, False), (224, True)])
def test_scales_that_fit_two_readings_need_joint_blocks(inner, is_ambiguous):
    weights = stored(inner=inner)
    tensors = weights.up.codes, weights.up.scales, weights.down.codes, weights.down.scales
    if is_ambiguous:
        with pytest.raises(fl.Error, match=r"pass joint_blocks=True .* or False"):
            fl.QuantExperts.from_quantized(*tensors)
    experts = fl.QuantExperts.from_quantized(*tensors, joint_blocks=False if is_ambiguous else None)
    assert torch.equal(experts.up[1].dequantize(), weights.up.dequantize()[1])


@torch.no_grad()
def test_an_experts_layer_has_its_bias_and_passes_a_loaded_one_on():
    experts = biased(stored())
    layer = experts.up[2]
    assert torch.equal(layer.bias, experts.gate_up_proj_bias[2])
    for index, assign in enumerate((False, True)):
        experts.up[index].load_state_dict(layer.state_dict(), assign=assign)
        assert digests(experts.up[index].state_dict()) == digests(layer.state_dict())


@torch.no_grad()
def test_biases_with_a_fused_activation_and_with_a_function(device):
    weights, given = stored(device), batch(device, 3)
    fused = biased(weights, activation=CLAMPED)
    biases = fused.gate_up_proj_bias, fused.down_proj_bias
    own = layer_of(weights, activation=lambda y: CLAMPED(*y.chunk(2, -1)), gate_up_bias=biases[0], down_bias=biases[1])
    assert (fused.fused_activation, own.fused_activation) == (CLAMPED, None)
    biases[0].data.mul_(2)  # which no version counter sees
    for experts in (fused, own):
        assert_layer(experts(*given), *given, pack_experts(weights), CLAMPED, biases)


@pytest.mark.parametrize("trained", range(4), ids=["input", "router", "up bias", "down bias"])
def test_each_gradient_is_that_of_the_dequantized_layer(device, trained):
    experts = biased(stored(device, scheme="int8-block")).requires_grad_(False)
    x, ids, weights = batch(device, dtype=torch.float32)
    leaf = (x, weights, experts.gate_up_proj_bias, experts.down_proj_bias)[trained].requires_grad_()
    up, down = (torch.stack([layer.dequantize() for layer in layers]) for layers in experts.layers().values())
    values = torch.einsum("mk,msnk->msn", x, up[ids]) + experts.gate_up_proj_bias[ids]
    slots = torch.einsum("msk,msnk->msn", fl.Activation()(*values.chunk(2, -1)), down[ids])
    plain = ((slots + experts.down_proj_bias[ids]) * weights[..., None]).sum(1)
    above = torch.randn_like(plain)
    assert distance(*(torch.autograd.grad(y, leaf, above)[0] for y in (experts(x, ids, weights), plain))) < 0.04


@pytest.mark.parametrize("gradients", [False, True])
def test_one_compiled_graph_serves_every_batch(device, gradients):
    experts = biased(stored(device), activation=CLAMPED).requires_grad_(gradients)
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (5, 11):
            given = batch(device, m)
            results = [call(*given) for call in (compiled, experts)]
            assert distance(*results) < 0.02
            if gradients:
                assert distance(*(torch.autograd.grad(y.sum(), experts.gate_up_proj_bias)[0] for y in results)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", lambda y: y[:, ::2].tanh() * y[:, 1::2]], ids=["fused", "a function"])
@torch.no_grad()
def test_a_cuda_graph_sees_a_new_routing_and_new_weights(activation):
    experts, other = (biased(stored("cuda"), activation=activation, top_k=2) for _ in range(2))
    given, graph = batch("cuda"), torch.cuda.CUDAGraph()
    experts(*given)
    with torch.cuda.graph(graph):
        result = experts(*given)
    for old, new in zip(given, batch("cuda"), strict=True):
        old.copy_(new)
    experts.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(*given))


@pytest.mark.gpu
@torch.no_grad()
def test_it_moves_between_the_cpu_and_the_gpu():
    experts, given = biased(stored(scheme="int8-block")), batch()
    expected, state = experts(*given), digests(experts.state_dict())
    assert experts.cuda().path == fl.select_path("int8-block").name
    assert distance(experts(*(each.cuda() for each in given)), expected) < 0.03
    assert digests(experts.state_dict()) == state
    assert torch.equal(experts.cpu()(*given), expected)


def test_a_cast_reaches_only_the_biases_and_an_empty_layer_can_be_filled():
    experts, given = biased(stored()), batch(dtype=torch.float16)
    before = experts.state_dict()
    after = experts.half().state_dict()
    assert {key for key in before if before[key].dtype != after[key].dtype} == {"gate_up_proj_bias", "down_proj_bias"}
    expected = experts(*given)
    experts.to("meta").load_state_dict(after, assign=True)
    assert torch.equal(experts(*given), expected)


@torch.no_grad()
def test_autocast_chooses_the_type_of_the_operands(device):
    experts, (x, *routing) = layer_of(stored(device)), batch(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = experts(x, *routing)
    assert torch.equal(result, experts(x.bfloat16(), *routing).float())


@pytest.mark.parametrize("kind", KINDS)
def test_copies_pickles_and_state_dicts_keep_every_bit(device, kind):
    experts, loaded = (biased(stored(device, **kind), activation=CLAMPED) for _ in range(2))
    given, place = batch(device), loaded.packed_up_codes.data_ptr()
    loaded.load_state_dict(experts.state_dict())
    assert loaded.packed_up_codes.data_ptr() == place
    for other in (copy.deepcopy(experts), pickle.loads(pickle.dumps(experts)), loaded):
        assert digests(other.state_dict()) == digests(experts.state_dict())
        assert torch.equal(other(*given), experts(*given))


def test_the_state_dict_is_that_of_its_layers():
    experts = layer_of(stored())
    lists = nn.ModuleDict({"up": nn.ModuleList(experts.up), "down": nn.ModuleList(experts.down)})
    assert digests(experts.state_dict()) == digests(lists.state_dict())
    experts.down[-1].load_state_dict(lists.down[0].state_dict())
    lists.down[-1] = lists.down[0]
    assert digests(experts.state_dict()) == digests(lists.state_dict())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: state.update(down_proj=torch.ones(4, 8, 8)), fl.Error, "read-only"),
        (lambda state: state.pop("down.1.weight"), fl.Error, "lacks down.1.weight"),
        (lambda state: state["down.3.weight_scale_inv"].fill_(float("nan")), fl.Error, "NaN"),
        (lambda state: state.update(layer_of(stored(inner=8)).state_dict()), fl.Error, "load the matching model"),
    ],
)
def test_a_bad_state_dict_changes_nothing(change, error, message):
    experts, state = layer_of(stored()), layer_of(stored()).state_dict()
    before = digests(experts.state_dict())
    change(state)
    with pytest.raises(error, match=message):
        experts.load_state_dict(state)
    assert digests(experts.state_dict()) == before


def test_missing_and_extra_experts_are_reported():
    experts = layer_of(stored())
    state = {key.replace("up.0", "up.9"): value for key, value in experts.state_dict().items()}
    missing, unexpected = experts.load_state_dict(state, strict=False)
    assert (missing, unexpected) == tuple([f"up.{n}.weight", f"up.{n}.weight_scale_inv"] for n in (0, 9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda weights: layer_of(weights, activation="tanh"), "unknown activation"),
        (lambda weights: layer_of(weights, activation=None), "pass a name"),
        (lambda weights: layer_of(weights, top_k=0), "positive integer"),
        (lambda weights: layer_of(weights, down_bias=torch.ones(HIDDEN)), r"pass 4×136 values"),
        (lambda weights: layer_of(weights, down_bias=[1]), "pass a tensor or None"),
        (lambda weights: layer_of(weights, activation=nn.SiLU())(*batch()), "columns together"),
        (lambda weights: layer_of(weights, name="moe")(*batch()[:2]), "^moe: the routing is missing"),
        (lambda weights: layer_of(weights)([1.0], *batch()[1:]), "pass a tensor"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(fl.Error, match=message):
        call(stored())


@given(
    st.sampled_from([(scheme, block) for scheme in SCHEMES.values() for block in scheme.blocks]),
    st.sampled_from([1, 40, 96, 128, 200]),
    st.integers(1, 300),
    st.integers(1, 2),
)
def test_a_stack_is_quantized_as_its_parts_would_be(encoding, height, k, parts):
    (scheme, block), values = encoding, uneven(3 * k, parts * height, "cpu").unflatten(0, (3, k)).mT
    alone = [fl.concatenate([fl.quantize(part, scheme, block=block) for part in each.chunk(parts)]) for each in values]
    together, expected = (
        quantize_stack(values, parts, scheme, block),
        torch.stack([each.dequantize() for each in alone]),
    )
    for each in (together, stack(alone, parts), together.per_row().regridded(together.grid)):
        assert each.scales.shape == together.scales.shape
        assert torch.equal(torch.stack([matrix.dequantize() for matrix in each.matrices()]), expected)
        assert torch.equal(each.dequantize(), expected)
        assert torch.equal(each.expert(-1).dequantize(), expected[-1])
    for cut in (
        lambda: together.T,
        lambda: together.rows(0, 1),
        lambda: together.columns(0, 1),
        lambda: fl.matmul(values[0], together),
    ):
        with pytest.raises(fl.Error):
            cut()
