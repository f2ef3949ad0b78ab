"""What a tensor is for, told from its name and its shape."""

import re
from collections.abc import Mapping

from ..folder.shards import Spec, StoredTensor
from . import families

UNKNOWN_EXPERTS = "experts in a layout that fp8linear does not know"
EMBEDDING = "embedding"
EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")

_EMBEDDING = re.compile(r"emb(ed|s?$|_)|^(wte|wpe|shared)$|relative_attention_bias")
_NORM = re.compile("norm|^ln", re.IGNORECASE)
_TABLE_SHARD = re.compile(r"(?P<table>.+)\.shard_\d+(\.weight)?")
_EXPERTS = re.compile("expert|moe|put_linear")
_IN_EXPERTS = re.compile(r"(?P<block>(.+\.)?experts)\..+")
_STACK = re.compile(
    r"(?P<holder>(.+\.)?(experts|\w*moe))\."
    r"(?P<part>(gate_up|gate|up|down)_proj|(?<=moe\.)(in|out)put_linear)(?P<end>\.weight)?"
)
_STACK_PARTS = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}  # Granite's names, and the usual ones
_CACHE_SCALE = re.compile(
    r".+\.(([qkv]|kv|prob)_(scale|zero_point)|(\w+_proj\.|prob_)output_scale|\w+_fake_quantizer\..+)"
)
_FEED_FORWARD = re.compile("mlp|ffn|ff|feed_forward")
_BLOCK = re.compile(
    r"attn|attention|mlp|ffn|feed_?forward|expert|moe|mixer|mamba|^(conv|self|intermediate|output|ff|dense\w+)$",
    re.IGNORECASE,
)
_IN_BLOCK = re.compile(
    r"""(?!((x|dt|weights)_proj|in_proj_(a|b|ba))$)  # the narrow matrices of Mamba's scan and of gated DeltaNet
    ( (\w+_)?proj(_\w+|\d)? | \w*_projection | (\w+_)?dense\w* | (c_)?fc\w* | (linear|lin)(_?\w+)? | (in|out)put_linear
    | w?[qkvo] | w[qkv]_[ab] | wkv | w?qkv\w? | w(1|2|3|12|13) | wi(_\d)? | wo_\w+ | w_pack | [cq]_attn
    | (q|k|v|out)_lin | query | key | value | (query_)?key_value | (query|key|value)_net | receptance
    | output | ((attn|ff)_)?out )""",
    re.IGNORECASE | re.VERBOSE,
)
_IN_LAYER = re.compile(  # for the families that have no module for the block
    r"fc\d|linear\d?|ffn(_output)?|(att|ff|q|k|v|o|in|out|gate|up|down)_proj|proj|(attn|ff)_out"
    r"|per_layer_(input_gate|projection)"
)
_IN_INDEXER = ("wq_b", "index_qk_proj")  # vLLM fuses an indexer's `wk` with its 16-bit `weights_proj`
_ADAPTER = re.compile(r"(^|[._])lora[._]")
_FUSED_BY_ENGINES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("key_proj", "value_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wi_0", "wi_1"),
)


def layer_name(weight: str) -> str:
    return weight.removesuffix(".weight")


def companion_name(weight: str, suffix: str) -> str:
    """What a weight's scales are called. Fused experts have no `.weight`: `down_proj` has `down_proj_scale_inv`."""
    if weight.endswith(".weight"):
        return f"{layer_name(weight)}.{suffix}"
    return f"{weight}_{suffix.removeprefix('weight_')}"


def owner_names(weight: str) -> list[str]:
    """The names that a weight's scales may be called after: its own, then that of the parameter that it loads into."""
    if table := table_of(weight):
        return [weight, f"{table}.weight"]
    if "put_linear" in weight and (stack := _STACK.fullmatch(weight)):
        return [weight, f"{expert_block(weight)}.{_STACK_PARTS.get(stack['part'], stack['part'])}"]
    return [weight]


def table_of(name: str) -> str | None:
    """The embedding table that `name` is one shard of."""
    match = _TABLE_SHARD.fullmatch(name) if ".shard_" in name else None
    return match["table"] if match else None


def is_table(name: str) -> bool:
    """Whether the matrix `name` is looked up by row, not multiplied."""
    parts = [part for part in (table_of(name) or layer_name(name)).split(".") if not part.isdigit()]
    if not parts or parts[-1] == "embed_out" or "proj" in parts[-1]:
        return False
    return parts == ["transformer", "w"] or _EMBEDDING.search(parts[-1]) is not None


def is_adapter(name: str) -> bool:
    """Whether this is a weight of a LoRA adapter, as PEFT, diffusers or kohya-ss names it."""
    return _ADAPTER.search(name) is not None


def is_cache_scale(name: str) -> bool:
    """Whether this is a static scale for an 8-bit KV cache or attention, under any writer's name."""
    return _CACHE_SCALE.fullmatch(name) is not None


def is_fused_experts(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this is a stack of matrices, one for each expert, in a layout that we know."""
    return len(shape) == 3 and _STACK.fullmatch(name) is not None


def holds_gate_and_up(name: str) -> bool:
    return "gate_up_proj" in name or "input_linear" in name


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether an engine might take this tensor for a linear layer's weight, and so must be told if it is left."""
    return (len(shape) == 2 and name.endswith(".weight")) or is_fused_experts(name, shape)


def why_not_linear(name: str, shape: tuple[int, ...]) -> str | None:
    """What a tensor is, unless it could be the weight of a linear layer or of fused experts."""
    if not is_matrix(name, shape):
        stacked = _EXPERTS.search(name) if len(shape) == 3 else len(shape) == 2 and ".experts." in name
        if stacked and not re.search(r"bias|router|gate\.", name):
            return UNKNOWN_EXPERTS
        return "convolution" if len(shape) > 2 and name.endswith(".weight") else "norm, bias or other parameter"
    if 0 in shape:
        return "empty"
    if is_table(name):
        return EMBEDDING
    return "norm, bias or other parameter" if _NORM.search(layer_name(name).rpartition(".")[2]) else None


def is_projection(name: str, shape: tuple[int, ...]) -> bool:
    """Whether engines are known to quantize this matrix: a projection of an attention, MLP or state-space block.

    Models have other linear layers, such as a draft layer's input, an indexer's weights or a residual mixer. Engines
    often build those in 16 bits whatever the checkpoint says, and then fail on 8-bit codes or take them for weights.
    """
    if is_fused_experts(name, shape):
        return True
    *above, leaf = layer_name(name).split(".")
    holder = next((part for part in reversed(above) if not part.isdigit()), "")
    if leaf.isdigit():  # in an nn.Sequential
        return holder == "layers" or holder.endswith("_adapter_list") or _FEED_FORWARD.fullmatch(holder) is not None
    if holder == "indexer":
        return leaf in _IN_INDEXER
    if _BLOCK.search(holder):
        return _IN_BLOCK.fullmatch(leaf) is not None
    return (above[-1].isdigit() if above else leaf != "linear") and _IN_LAYER.fullmatch(leaf) is not None


def expert_block(name: str) -> str | None:
    """The module in which engines hold the routed experts that `name` belongs to, if it belongs to any."""
    if "expert" not in name and "moe" not in name:
        return None
    if inside := _IN_EXPERTS.fullmatch(name):
        return inside["block"]
    if stack := _STACK.fullmatch(name):
        return f"{stack['holder']}.experts"
    return None


def fusion_group(name: str) -> str:
    """A key shared by the weights that serving engines join, and therefore need stored alike."""
    parent, _, leaf = layer_name(name).rpartition(".")
    return expert_block(name) or next((f"{parent}.{'+'.join(g)}" for g in _FUSED_BY_ENGINES if leaf in g), name)


def is_fused_before_another(name: str) -> bool:
    """Whether engines put the rows of another linear layer right after this weight's."""
    leaf = layer_name(name).rpartition(".")[2]
    return expert_block(name) is None and any(leaf in group[:-1] for group in _FUSED_BY_ENGINES)


def experts_are_transposed(name: str, specs: Mapping[str, Spec | StoredTensor], config: families.Config) -> bool:
    """Whether the fused experts `name` are a stack of K×N matrices. Families differ, and some have used both."""
    match = _STACK.fullmatch(name)
    assert match is not None
    if match["end"] and not match["holder"].endswith("experts"):
        return False  # Granite and Step, whose stacks are modules of their own
    gate_up, down = (
        specs.get(f"{match['holder']}.{part}{match['end'] or ''}") for part in ("gate_up_proj", "down_proj")
    )
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        return gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])
    n, k = specs[name].shape[1:]
    return n != k and families.size(config, "hidden_size") == (k if match["part"] == "down_proj" else n)
