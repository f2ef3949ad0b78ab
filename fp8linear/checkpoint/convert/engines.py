"""What stock engines can load: vLLM 0.35's architectures, and the weights whose scales a loader would misplace."""

from functools import cache
from importlib.resources import files

from ...quant.schemes import CHANNEL, FP8_BLOCK, MXFP8, Block, Scheme
from .. import families, roles
from ..folder.layouts import Layout
from ..folder.shards import StoredTensor
from ..read.reader import Checkpoint

_QKV = ("q_proj", "k_proj", "v_proj", "wq", "wk", "wv")  # V goes with the others, since vLLM fuses the three
_DELTA_INPUTS = ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj")  # of Kimi Delta Attention


@cache
def vllm_architectures() -> frozenset[str]:
    """The names in vLLM's registry of models, without those of draft models and of its transformers back end."""
    return frozenset(files(__package__).joinpath("vllm_architectures.txt").read_text(encoding="utf-8").split())


def has_architecture(checkpoint: Checkpoint) -> bool:
    """Whether vLLM has code of its own for this model, and we know the names that it gives the layers."""
    config = checkpoint.config
    if checkpoint.layout is Layout.MISTRAL:
        return not any(config.get(key) for key in ("moe", "vision_encoder", "multimodal"))
    names = config.get("architectures")
    known = isinstance(names, list) and any(isinstance(name, str) and name in vllm_architectures() for name in names)
    return known and checkpoint.layout is Layout.TRANSFORMERS


def transformers_reads_experts(scheme: Scheme, block: Block, fused: bool) -> bool:
    """Whether stock transformers can load such experts from compressed-tensors. It drops the scales of fused ones."""
    return (scheme, block) == (FP8_BLOCK, CHANNEL) and not fused


def why_misread(checkpoint: Checkpoint, tensor: StoredTensor, scheme: Scheme, block: Block) -> str | None:
    """Why vLLM would load wrong values from this weight if we stored it so, or None if it would not."""
    config, mistral = checkpoint.config, checkpoint.layout is Layout.MISTRAL
    parent, _, leaf = roles.layer_name(tensor.name).rpartition(".")
    if len(tensor.shape) == 3 and families.is_family(config, "gpt_oss", "zaya"):
        return "vLLM does not load the scales of this family's experts"
    if (
        (scheme == MXFP8 or block == CHANNEL)
        and families.is_family(config, "qwen3_vl_moe")
        and roles.is_fused_experts(tensor.name, tensor.shape)
        and roles.experts_are_transposed(tensor.name, checkpoint.tensors, config)
    ):
        return f"vLLM transposes this family's experts, and not their {'MXFP8' if scheme == MXFP8 else 'row'} scales"
    if leaf in _DELTA_INPUTS and f"{parent}.f_a_proj.weight" in checkpoint.tensors:
        narrow, stored = checkpoint.tensors.get(f"{parent}.b_proj.weight"), checkpoint.weights.get(tensor.name)
        is_as_published = stored is not None and stored.encoding.stored_block == block
        if narrow and len(narrow.shape) == 2 and narrow.shape[0] % block[0] and not is_as_published:
            return "stock vLLM fuses it with b_proj, whose few rows would shift the blocks that follow"
    if leaf in _QKV and (mistral or families.is_family(config, "llama4", "llama4_text")):
        # These loaders reorder the rows within each head. Only Llama 4's reorders scales too, if a `weight_scale`.
        within_blocks = block[0] % (families.head_size(config) or 1) == 0 and block[0] > 1
        if not within_blocks and (mistral or scheme.rotated or block[0] > 1):
            return "vLLM reorders the rows of this family's Q and K, and not their scales"
    if leaf == "qkv_proj" and families.qkv_chunks(config) and tensor.name not in checkpoint.weights:
        return "vLLM expects this family's 8-bit QKV in another order of rows"
    return None
