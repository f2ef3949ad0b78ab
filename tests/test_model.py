"""`quantize_model`, on made-up models and on pretrained ones."""

import copy
import os
import weakref

import pytest
import torch
import transformers
from torch import nn

import fp8linear as fl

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


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 50}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))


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
    weights, alive, original = [weakref.ref(layer.weight) for layer in model.values()], [], fl.reference.quantize

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return original(*arguments)

    monkeypatch.setattr(fl.reference, "quantize", counting)
    fl.quantize_model(model)
    assert alive == [3, 2, 1]


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda layer: layer.weight.data[3].fill_(float("nan")), {}, "^last: .*NaN or infinite"),
        (lambda layer: layer.weight.data[3].fill_(-float("inf")), {}, "^last: .*NaN or infinite"),
        (lambda layer: layer.double(), {}, "^last: .*torch.float64"),
        (lambda layer: layer.to("meta"), {}, "^last: .*meta device"),
        (lambda layer: None, {"scheme": "fp8"}, "unknown scheme 'fp8'"),
        (lambda layer: None, {"path": "hopper"}, "^first: .*not on an NVIDIA GPU"),
        (lambda layer: None, {"block": (64, 64)}, r"^first: .*no block \(64, 64\)"),
        (lambda layer: None, {"ignore": ["lsat"]}, "'lsat' matches no module"),
    ],
)
def test_a_failure_changes_nothing(spoil, options, message):
    model = layers("first", "last")
    spoil(model["last"])
    before = list(model.values())
    with pytest.raises(fl.Error, match=message):
        fl.quantize_model(model, **options)
    assert list(model.values()) == before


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
    config._register_custom_module({fl.QuantLinear: peft.tuners.lora.Linear})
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
