"""The option `head`, beside stock vLLM's logits and the exact ones."""

import pytest
import torch
from vllm.config import LoRAConfig, SpeculativeConfig, set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.models import qwen3
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.ops import head as ops
from fp8linear.serving import head as serving

from ...support.oracle import assert_product
from ...support.simulator import CHIPS, Simulator, needs_simulator
from ..engines import checkpoints
from ..engines.checkpoints import SMALL_QWEN3
from .harness import RELEASE, dialect_config, engine_config
from .models import CPU_ONLY, load
from .pieces import as_rank, reload
from .test_head import GEMMA_2, HEAD, TABLE, TIED, rotated
from .whole import no_kernels

pytestmark = [CPU_ONLY, pytest.mark.usefixtures("attention_without_a_gpu")]

REFINED, WEIGHT = {"head": "refined"}, "lm_head.weight"
NGRAM = SpeculativeConfig(method="ngram", num_speculative_tokens=1)


def hidden(m=3, k=384):
    return torch.randn(m, k, generator=torch.Generator().manual_seed(7)).bfloat16()  # the weights' seed is 0


def assert_refined(logits, x, weight, after=lambda exact: exact):
    """The likeliest are as good as FP32 sums, and the rest as good as 8 bits, but no better."""
    exact = after(x.double() @ weight.double().T)
    assert (logits.dtype, logits.shape) == (torch.float32, exact.shape)
    error = (logits - exact).abs() / exact.std()
    assert error.gather(1, exact.topk(3).indices).max() < 1e-5
    assert 1e-3 < error.median() < error.max() < 0.08


def assert_as_stock(model, folder, x, **settings):
    logits, stocks = (each.compute_logits(x) for each in (model, load(folder, flag=None, **settings)))
    assert logits.dtype == stocks.dtype
    assert torch.equal(logits, stocks)


@pytest.fixture
def where_it_pays(monkeypatch):
    """An H100 that is simulated, with a gigabyte to spare, for which even our tiny heads are large enough."""
    Simulator(monkeypatch, CHIPS["hopper"])
    monkeypatch.setattr(serving, "FEWEST_WEIGHTS", 2**16)
    monkeypatch.setattr(serving, "spare_bytes", lambda _: 2**30)


def test_few_tokens_are_refined_and_many_get_stocks_bits(source, log):
    model, weight = load(source, REFINED), checkpoints.read(source)[1][WEIGHT]
    most = ops.most_tokens(320, 384)
    assert_refined(model.compute_logits(x := hidden(most)), x, weight)
    assert_as_stock(model, source, hidden(most + 1))
    assert (
        f"the output head is refined for up to {most} tokens, on path reference; its 8-bit copy takes 0.1 MiB"
        in log()[-1]
    )


@pytest.mark.parametrize("options", [None, {"head": "16-bit"}, REFINED | {"ignore": ["lm_head"]}])
def test_a_head_that_is_not_asked_for_on_a_chip_that_we_have_not_timed(source, log, options):
    assert_as_stock(load(source, options), source, hidden())
    assert not any("head" in line for line in log())


@needs_simulator
def test_auto_takes_it_where_it_pays(source, where_it_pays, log):
    assert_refined(load(source).compute_logits(x := hidden()), x, checkpoints.read(source)[1][WEIGHT])
    assert "on path hopper; its 8-bit copy takes" in log()[-1]


@needs_simulator
@pytest.mark.parametrize(
    ("change", "options", "said"),
    [
        (("FEWEST_WEIGHTS", 320 * 384 + 1), {}, ""),
        (("spare_bytes", lambda _: 320 * 384 * 33), {}, "not refined, because its 8-bit copy would take over 3%"),
        (None, {"path": "weight-only"}, "not refined, because we have not timed"),
        (None, {"head": "16-bit"}, ""),
    ],
)
def test_auto_passes_it_over_even_if_strict(source, where_it_pays, monkeypatch, log, change, options, said):
    if change:
        monkeypatch.setattr(serving, *change)
    assert_as_stock(load(source, options | {"strict": True}), source, hidden())
    assert [said in line for line in log() if "head" in line] == [True] * bool(said)


class OwnProcessor(LogitsProcessor):
    pass


def newer_apply_head(self, lm_head, hidden_states, embedding_bias, something_new=None):
    return lm_head.quant_method.apply(lm_head, hidden_states, embedding_bias)


EMBEDDINGS_TOO = {"enable_embedding_modules": True} if RELEASE >= (0, 35) else {}  # 0.34 adapts them by default
OBSTACLES = {
    "LoRA": lambda patch, engine: setattr(engine, "lora_config", LoRAConfig(target_modules=["embed_tokens"])),
    "can take": lambda patch, engine: setattr(engine, "lora_config", LoRAConfig(**EMBEDDINGS_TOO)),
    "another type": lambda patch, engine: setattr(engine.model_config.hf_config, "head_dtype", "float32"),
    "on the batch": lambda patch, engine: patch.setenv("VLLM_BATCH_INVARIANT", "1"),
    "elastic": lambda patch, engine: setattr(engine.parallel_config, "enable_elastic_ep", True),
    "of its own": lambda patch, engine: patch.setattr(qwen3, "LogitsProcessor", OwnProcessor),
    "in a way": lambda patch, engine: patch.setattr(LogitsProcessor, "_apply_head", newer_apply_head),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_where_it_cannot_serve_the_log_says_why_and_strict_stops(source, monkeypatch, log, reason):
    def edit(engine):
        OBSTACLES[reason](monkeypatch, engine)

    assert_as_stock(load(source, REFINED, edit), source, hidden(), edit=edit)
    assert "the output head is served in 16 bits" in log()[-1]
    assert reason in log()[-1]
    with pytest.raises(fl.Error, match=reason):
        load(source, REFINED | {"strict": True}, edit)


def test_an_unknown_value():
    with pytest.raises(Exception, match="choose one of auto, refined, 16-bit"):
        dialect_config(options={"head": "8-bit"})


def test_an_embedding_that_is_the_head_with_a_soft_cap_and_a_scale(tmp_path):
    folder = checkpoints.random_model(tmp_path, GEMMA_2 | {"final_logit_softcapping": 5.0})
    model, table, x = load(folder, REFINED), checkpoints.read(folder)[1][TABLE], hidden(3, 256) / 8
    model.logits_processor.scale = 0.5
    assert_refined(model.compute_logits(x), x, table, lambda exact: 2.5 * (exact / 5).tanh())
    model.logits_processor.scale = -1.0  # the likeliest would then be the lowest
    assert model.compute_logits(x).dtype == torch.bfloat16


def test_padding_takes_no_place_among_the_candidates(source, tmp_path):
    """All real logits are below the padding's zeros, and the best lie in the same group of ids as it."""
    config, tensors = checkpoints.read(source)
    weight, x = tensors[WEIGHT], hidden()
    weight[:, 0], weight[32:64, 0], x[:, 0] = -0.5, -0.25, 24
    logits = load(checkpoints.write(tmp_path, config, tensors), REFINED).compute_logits(x)
    assert logits.max() < 0
    assert_refined(logits, x, weight)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_refines_its_own_rows_and_gives_fp32_even_if_its_check_fails(source, monkeypatch, log, rank):
    def local_logits():
        with as_rank(rank, 2, everywhere=True):
            model = load(source, REFINED)
        return model.logits_processor(model.lm_head, x, skip_gather=True)[:, : len(rows)]

    def fail(*_):
        raise ops.CheckFailed("a kernel was wrong")

    rows, x = checkpoints.read(source)[1][WEIGHT][160 * rank :][:160], hidden()
    assert_refined(local_logits(), x, rows)
    monkeypatch.setattr(ops, "prepare", fail)
    torch.testing.assert_close(local_logits(), x.float() @ rows.float().T)
    assert "served in 16 bits, because a kernel was wrong" in log()[-1]
    assert_as_stock(load(source, REFINED), source, x)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("way", ["layerwise", "direct", "kernel format", "load_weights alone", "in place"])
def test_the_copy_follows_every_kind_of_update(tmp_path, monkeypatch, way, is_tied):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if way == "layerwise" else "direct")
    folder, engines = checkpoints.random_quantized_model(tmp_path, SMALL_QWEN3 | (TIED if is_tied else {})), []
    model, tensors, name = (
        load(folder, REFINED, engines.append),
        checkpoints.read(folder)[1],
        TABLE if is_tied else WEIGHT,
    )
    codes = model.lm_head.fp8linear_head.copy.codes
    before, tensors[name] = codes.clone(), tensors[name].flip(0)
    padded = torch.nn.functional.pad(tensors[name], (0, 0, 0, 20))
    if way == "load_weights alone":
        model.load_weights([(name, tensors[name])])
    elif way == "in place":
        model.lm_head.weight.copy_(padded)
    else:
        if way == "kernel format":
            model.lm_head.weight.data.copy_(padded)
            finalize_model_weights(model)
        else:
            reload(model, tensors, engines[0])
        assert not torch.equal(codes, before), "a draft's captured graph would still see the old head"
    assert_refined(model.compute_logits(x := hidden()), x, tensors[name])
    assert model.lm_head.fp8linear_head.copy.codes is codes


def test_compiled_code_keeps_vllms_head(source):
    model, x = load(source, REFINED), hidden()
    compiled = torch.compile(model.logits_processor, fullgraph=True, backend="eager")
    assert torch.equal(compiled(model.lm_head, x), load(source, flag=None).compute_logits(x))


def load_pair(folder, options):
    """A target and its draft, each loaded as the engine loads it."""
    with no_kernels():
        engine = engine_config(folder, options)
        engine.speculative_config = SpeculativeConfig(
            method="mtp",
            num_speculative_tokens=1,
            target_model_config=engine.model_config,
            target_parallel_config=engine.parallel_config,
        )
        with set_current_vllm_config(engine):
            target = get_model(vllm_config=engine)
            return target, load_eagle_model(target, engine)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return checkpoints.hybrid_with_draft_layer(tmp_path_factory.mktemp("mtp"))


def test_a_draft_borrows_the_copy_and_keeps_stocks_type(with_mtp, log):
    target, draft = load_pair(with_mtp, REFINED)
    weight, x = checkpoints.read(with_mtp)[1][WEIGHT], hidden(3, 256)
    assert_refined(logits := target.compute_logits(x), x, weight)
    assert draft.compute_logits(x).dtype == torch.bfloat16
    assert torch.equal(draft.compute_logits(x), logits.bfloat16())
    assert torch.equal(draft.logits_processor.get_top_tokens(draft.lm_head, x), logits.bfloat16().argmax(1))
    assert sum("head is refined" in line for line in log()) == 1
    assert sum("linear layers run" in line for line in log()) == 2


def test_a_draft_that_keeps_its_head_gets_its_own_copy(source):
    target, draft = load(source, REFINED), load(source, REFINED, runner="draft")
    assert draft.lm_head.fp8linear_head is not target.lm_head.fp8linear_head
    assert torch.equal(draft.compute_logits(x := hidden()), target.compute_logits(x).bfloat16())


@pytest.mark.parametrize("options", [HEAD, HEAD | REFINED])
def test_an_included_head_serves_the_target_and_the_draft_in_8_bits(with_mtp, log, options):
    weight, x = checkpoints.read(with_mtp)[1][WEIGHT], hidden(3, 256)
    for model in load_pair(with_mtp, options):
        assert_product(logits := model.compute_logits(x), x, rotated(weight))
        assert logits.dtype == torch.bfloat16
    assert not any("output head" in line for line in log())
    assert sum("linear layers run" in line for line in log()) == 2


def test_a_stored_head_serves_under_speculative_decoding(tmp_path):
    source = checkpoints.random_model(tmp_path / "source", SMALL_QWEN3)
    folder = convert(source, tmp_path / "model", search=False, workers=1, **HEAD).dest
    weight, x = rotated(fl.load_model(folder).lm_head.dequantize(torch.bfloat16)), hidden()
    for runner in ("generate", "draft"):
        model = load(folder, edit=lambda engine: setattr(engine, "speculative_config", NGRAM), runner=runner)
        assert_product(model.compute_logits(x), x, weight)
