"""`quantize_model`, on made-up models and on pretrained ones."""

import copy
import os
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import fp8linear as fl
from fp8linear.quant import reference

from ..compatibility.common import qwen_moe

MINILM = os.environ.get("FP8LINEAR_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
SENTENCES = [
    "The harbour froze over in January, and the ferries stopped for a week.",
    "Preheat the oven, then fold the egg whites into the batter.",
    "A compiler turns source code into instructions that a processor can run.",
    "She missed the last train and walked home along the river.",
    "Interest rates rose for the third time this year.",
    "Why is the sky blue?",
]


def quantized_names(model):
    return {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, fl.QuantLinear)}


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(8, 8) for name in names})


def tiny_llama(kind="LlamaForCausalLM", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 50}
    return getattr(transformers, kind)(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **settings))


def test_sensitive_layers_are_left_alone():
    model = layers("lm_head", "up")
    model.update({"mlp": layers("gate", "gate_proj"), "visual": layers("fc"), "embed": nn.Embedding(8, 8)})
    model.update({"attention": nn.MultiheadAttention(8, 2), "tied": nn.Linear(8, 8), "alias": model["up"]})
    model["tied"].weight = model["embed"].weight
    assert quantized_names(fl.quantize_model(model)) == {"up", "alias", "mlp.gate_proj"}
    assert model["alias"] is model["up"]


def test_ignore_matches_whole_parts():
    model = nn.ModuleDict({"layers": nn.ModuleList(layers("up") for _ in range(11))})
    assert quantized_names(fl.quantize_model(model, ignore=["layers.1"])) == {
        f"layers.{i}.up" for i in range(11) if i != 1
    }


def test_each_old_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = layers("a", "b", "c")
    weights, alive, original = [weakref.ref(layer.weight) for layer in model.values()], [], reference.quantize

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return original(*arguments)

    monkeypatch.setattr(reference, "quantize", counting)
    fl.quantize_model(model)
    assert alive == [3, 2, 1]


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda layer: layer.weight.data[3].fill_(float("nan")), {}, "^last: .*NaN or infinite"),
        (lambda layer: layer.weight.data[3].fill_(-float("inf")), {}, "^last: .*NaN or infinite"),
        (lambda layer: layer.double(), {}, "^last: .*torch.float64"),
        (lambda layer: setattr(layer.bias, "data", layer.bias.double()), {}, "^last: the bias has dtype torch.float64"),
        (lambda layer: setattr(layer, "weight", nn.Parameter(torch.eye(8).to_sparse())), {}, "^last: .*to_dense"),
        (lambda layer: setattr(layer, "weight", nn.UninitializedParameter()), {}, "^last: this lazy layer"),
        (lambda layer: layer.to("meta"), {}, "^last: .*meta device"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), {}, "^last: a hook recomputes its weight"),
        (lambda layer: prune.l1_unstructured(layer, "bias", 0.5), {}, "^last: a hook recomputes its bias"),
        (nn.utils.weight_norm, {}, "^last: a hook recomputes its weight.*remove_weight_norm"),
        (nn.utils.spectral_norm, {}, "^last: a hook recomputes its weight.*remove_spectral_norm"),
        (lambda layer: setattr(layer, "forward", torch.relu), {}, "^last: its `forward` was replaced"),
        (lambda layer: None, {"scheme": "fp8"}, "unknown scheme 'fp8'"),
        (lambda layer: None, {"path": "hopper"}, "^first: .*not on an NVIDIA GPU"),
        (lambda layer: None, {"block": (64, 64)}, r"^first: .*no block \(64, 64\)"),
        (lambda layer: None, {"ignore": ["lsat"]}, "'lsat' matches no module"),
        (lambda layer: None, {"include": ["lsat"]}, "'lsat' matches no module"),
        (lambda layer: None, {"ignore": [0]}, "not a string"),
        (lambda layer: None, {"ignore": ["first", "last"]}, "no linear layer to quantize; check `ignore`"),
        (lambda layer: None, {"block": (128, 1)}, "no block"),
        (lambda layer: None, {"path": None}, "unknown path None"),
        (lambda layer: None, {"batch_invariant": "no"}, "True or False"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_failure_changes_nothing(spoil, options, message):
    model = layers("first", "last")
    spoil(model["last"])
    before = list(model.values())
    with pytest.raises(fl.Error, match=message):
        fl.quantize_model(model, **options)
    assert list(model.values()) == before


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_is_no_plain_module_is_named():
    for model, message in [({}, "is a dict"), (torch.jit.script(nn.Sequential(nn.Linear(8, 8))), "TorchScript")]:
        with pytest.raises(fl.Error, match=message):
            fl.quantize_model(model)


def test_include_opts_in_what_is_left_by_default():
    model = layers("lm_head", "router", "up")
    model.update({"embed": nn.Embedding(8, 8), "attention": nn.MultiheadAttention(8, 2), "lazy": nn.LazyLinear(8)})
    for pattern in ("embed", "out_proj"):
        with pytest.raises(fl.Error, match=f"'{pattern}' picks no layer that can be quantized"):
            fl.quantize_model(model, include=pattern)
    fl.quantize_model(model, "mxfp8", include=["lm_head", "router"], ignore=["up", "lazy"])
    assert [type(model[name]) for name in ("lm_head", "router", "up")] == [
        fl.RotatedInt8Linear,
        fl.MXFP8Linear,
        nn.Linear,
    ]
    with pytest.raises(fl.Error, match=r"no linear layer to quantize; name output heads.* in `include`"):
        fl.quantize_model(layers("lm_head"), ignore=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "mxfp8"}, "^a: already quantized as fp8-block"),
        ({"block": (1, 128)}, r"^a: already quantized in blocks of \(128, 128\)"),
        ({"batch_invariant": True}, "^a: already quantized without batch_invariant"),
        ({"path": "nonsense"}, "unknown path"),
        ({"block": (64, 64)}, "no block"),
    ],
)
def test_a_second_call_applies_its_options_or_refuses_them(options, message):
    model = fl.quantize_model(layers("a", "lm_head"), include="lm_head")
    before = list(model.values())
    assert list(fl.quantize_model(model, path="reference", block=(128, 128)).values()) == before
    with pytest.raises(fl.Error, match=message):
        fl.quantize_model(model, **options)
    model["b"] = nn.Linear(8, 8)
    fl.quantize_model(model, "int8-block", block=(1, 128), batch_invariant=True)
    assert (model["b"].scheme.name, model["b"].layout.block, model["b"].batch_invariant) == (
        "int8-block",
        (1, 128),
        True,
    )
    assert model["a"] is before[0]


@pytest.mark.parametrize("how", ["eager", "compiled", "by hand"])
@torch.no_grad()
def test_pytorchs_encoder_calls_our_layers_in_inference(device, how):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device), torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    if how == "by hand":
        for block in model.layers:
            block.linear1 = fl.BlockFP8Linear.from_linear(block.linear1)
    else:
        fl.quantize_model(model, ignore="layers.0")
    expected = model.train()(x, src_key_padding_mask=padding)  # training never takes the fused path
    run = torch.compile(model.eval(), backend="eager", fullgraph=True) if how == "compiled" else model.eval()
    error = (run(x, src_key_padding_mask=padding) - expected).norm()
    fused = fl.dequantize_model(model)(x, src_key_padding_mask=padding)  # the same weights, and inputs not rounded
    assert error < max(0.2 * (fused - expected)[~padding].norm(), 1e-5)  # `weight-only` does not round them either


def test_dequantizing_hands_the_hooks_back():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    model[0].gain = 3
    handle = model[0].register_forward_hook(lambda layer, _, out: layer.gain * out)
    weight = fl.quantize_model(model)[0].dequantize()
    assert torch.equal(fl.dequantize_model(model)(x), 3 * nn.functional.linear(x, weight, model[0].bias))
    assert (type(model[0]), list(model.buffers())) == (nn.Linear, [])
    handle.remove()
    assert torch.equal(model(x), nn.functional.linear(x, weight, model[0].bias))


@pytest.mark.parametrize("name", ["self_attn.q_proj.weight", "mlp.experts.down_proj"])
def test_a_dequantized_model_is_quantized_again_only_if_it_has_not_changed(name):
    model = fl.dequantize_model(fl.quantize_model(qwen_moe().float()))
    for cast in (torch.float32, torch.float16, torch.bfloat16):
        fl.quantize_model(copy.deepcopy(model).to(cast).float())
    model.model.layers[0].get_parameter(name).data += 1e-4
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(fl.Error, match=r"dequantized and then changed.*--adapter DIR"):
            fl.quantize_model(each)
    fresh = qwen_moe()
    fresh.load_state_dict(model.state_dict())
    assert quantized_names(fl.quantize_model(fresh))


def test_a_head_that_was_tied_again_can_be_quantized_again():
    model = fl.dequantize_model(fl.quantize_model(tiny_llama(tie_word_embeddings=True), include="lm_head"))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head" in quantized_names(fl.quantize_model(model, include="lm_head"))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.ModuleDict({"inner": model}),
        lambda model: nn.Sequential(nn.Sequential(model)),
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
    ],
)
@pytest.mark.parametrize("head", ["score", "lm_head", "classifier"])
def test_a_wrapped_model_is_quantized_as_the_bare_one(wrap, head):
    if head == "classifier":  # a model that is only a tower
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.CLIPForImageClassification(transformers.CLIPConfig(vision_config=vision))
    else:
        model = tiny_llama("LlamaForSequenceClassification" if head == "score" else "LlamaForCausalLM")
    bare, wrapped = fl.quantize_model(copy.deepcopy(model)), fl.quantize_model(wrap(model))
    assert quantized_names(model) == quantized_names(bare)
    assert type(getattr(model, head)) is nn.Linear
    fl.quantize_model(fl.quantize_model(wrapped, include=head), include=head)
    assert type(getattr(model, head)) is fl.RotatedInt8Linear


def test_pytorchs_wrappers_hide_no_plain_models_head():
    model = layers("up", "head")
    fl.quantize_model(torch.compile(nn.DataParallel(model), backend="eager"))
    assert quantized_names(model) == {"up"}


def test_hooks_still_run_and_their_handles_still_remove_them(device):
    model, calls = nn.Sequential(nn.Linear(8, 8)).to(device), []
    plain, old = fl.quantize_model(copy.deepcopy(model)), model[0]
    handles = [
        old.register_forward_pre_hook(lambda _, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True),
        old.register_forward_hook(lambda _, args, kwargs, out: out + 1, with_kwargs=True),
        old.register_forward_hook(lambda layer, *_: calls.append(layer), always_call=True),
        old.register_full_backward_pre_hook(lambda _, grads: (4 * grads[0],)),
        old.register_full_backward_hook(lambda _, grads, __: (-grads[0],)),
    ]
    del old
    fl.quantize_model(model)
    x = torch.randn(3, 8, device=device, requires_grad=True)

    def gradient(network):
        return torch.autograd.grad(network(x).sum(), x)[0]

    assert torch.equal(model(x), plain(2 * x) + 1)
    assert torch.equal(gradient(model), -8 * gradient(plain))
    with pytest.raises(fl.Error):
        model(x[:, :5])
    assert calls == [model[0]] * 3
    for handle in handles:
        handle.remove()
    assert torch.equal(model(x), plain(x))
    assert torch.equal(gradient(model), gradient(plain))
    assert len(calls) == 3


def test_a_hook_finds_what_it_keeps_on_the_layer():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(3, 8)
    plain, old = fl.quantize_model(copy.deepcopy(model)), model[0]
    old.gain, old.shift, old.after = 3, nn.Parameter(torch.randn(8)), nn.Tanh()
    old.register_buffer("mask", torch.arange(8) % 2, persistent=False)
    old.register_forward_hook(lambda layer, _, out: layer.after(layer.gain * out + layer.shift) * layer.mask)
    fl.quantize_model(model)
    assert torch.equal(model(x), torch.tanh(3 * plain(x) + old.shift) * old.mask)
    assert set(model[0].state_dict()) == {"weight", "weight_scale_inv", "bias", "shift"}


def test_what_was_registered_on_a_layer_stays_with_it(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(8, 8))
        model[0].shift, model[0].after = nn.Parameter(torch.randn(8)), nn.LayerNorm(8)
        model[0].register_buffer("mask", torch.randn(8))
        return model

    model = build()
    extras = {key: value for key, value in model.state_dict().items() if key != "0.weight"}
    fl.save_model(fl.quantize_model(model), tmp_path)
    loaded = [fl.load_weights(each, tmp_path) for each in (build(), fl.quantize_model(build()))]
    for each in (*loaded, copy.deepcopy(model), fl.dequantize_model(model)):
        assert all(torch.equal(each.state_dict()[key], value) for key, value in extras.items())


def test_fused_experts_keep_their_hooks():
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, num_experts=2, num_experts_per_tok=1, **sizes)
    config.vocab_size = 50
    model, seen = transformers.Qwen3MoeModel(config), []
    model.layers[0].mlp.experts.register_forward_hook(lambda module, *_: seen.append(type(module).__name__))
    fl.quantize_model(model)(torch.arange(5)[None])
    assert seen == ["QuantExperts"]
    assert not hasattr(model.layers[0].mlp.experts, "down_proj")


def test_a_pruned_layer_can_be_ignored_or_made_permanent():
    model = layers("pruned", "plain")
    mask = prune.l1_unstructured(model["pruned"], "weight", 0.5).weight_mask
    with pytest.raises(fl.Error, match="a hook recomputes its weight"):
        fl.BlockFP8Linear.from_linear(model["pruned"])
    assert quantized_names(fl.quantize_model(model, ignore="pruned")) == {"plain"}
    prune.remove(model["pruned"], "weight")
    assert torch.equal(fl.quantize_model(model)["pruned"].dequantize() != 0, mask.bool())


@torch.no_grad()
def test_a_parametrized_layer_is_quantized_as_it_computes():
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(8, 8)))
    model[0].parametrizations.weight.original0.mul_(5)
    expected = fl.quantize(model[0].weight, "fp8-block").dequantize()
    assert torch.equal(fl.quantize_model(model)[0].dequantize(), expected)
    assert list(dict(model.named_parameters())) == ["0.bias"]


def test_a_dispatched_layer_still_fetches_its_input(device):
    accelerate = pytest.importorskip("accelerate")

    class Elsewhere:
        """An input that only accelerate's hook can bring to the layer."""

        def to(self, where, **_):
            return x.to(where)

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device), torch.randn(3, 8)
    expected = fl.quantize_model(copy.deepcopy(model))(x.to(device))
    place = 0 if device == "cuda" else device
    accelerate.dispatch_model(model, {"0": place, "1": place}, force_hooks=True)
    assert quantized_names(fl.quantize_model(model)) == {"0", "1"}
    assert torch.equal(model[1](model[0](Elsewhere())), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(model(x.to(device)), expected)


def test_accelerates_other_hooks_are_refused_until_they_are_removed():
    accelerate = pytest.importorskip("accelerate")
    offloaded = accelerate.cpu_offload(nn.Sequential(nn.Linear(8, 8)), "cpu")
    with pytest.raises(fl.Error, match=r"^0: .*without offloading"):
        fl.quantize_model(offloaded)
    model = layers("only")
    accelerate.cpu_offload_with_hook(model["only"], "cpu")
    with pytest.raises(fl.Error, match=r"^only: accelerate's CpuOffload .*remove_hook_from_module"):
        fl.quantize_model(model)
    accelerate.hooks.remove_hook_from_module(model["only"])
    assert quantized_names(fl.quantize_model(model)) == {"only"}


def test_gpt2s_transposed_layers(device, path):
    config = transformers.GPT2Config(n_embd=96, n_layer=2, n_head=2, vocab_size=50)
    model, tokens = transformers.GPT2LMHeadModel(config).to(device).eval(), torch.arange(20, device=device)[None]
    quantized = fl.quantize_model(copy.deepcopy(model))
    assert len(quantized_names(quantized)) == 8
    assert quantized.transformer.h[0].attn.c_attn.path == path
    expected = model(tokens).logits
    assert (quantized(tokens).logits - expected).norm() < 0.06 * expected.norm()


def test_lora_trains_on_a_quantized_base(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], r=8, lora_alpha=32)
    model = peft.get_peft_model(fl.quantize_model(tiny_llama().to(device)), config)
    optimizer, tokens, losses = torch.optim.Adam(model.parameters(), 0.01), torch.arange(30, device=device)[None], []
    for _ in range(15):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "q_proj.lora_" in name)


def test_minilm_keeps_its_embeddings(device, path):
    model = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.bfloat16).to(device)
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def embed():
        return (model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]).sum(1)

    original = embed()
    fl.quantize_model(model)
    assert [model.get_submodule(name).path for name in quantized_names(model)] == [path] * 36
    cosines = torch.cosine_similarity(embed(), original)
    print(f"lowest cosine on {path}: {cosines.min():.4f}")
    assert cosines.min() >= 0.99
