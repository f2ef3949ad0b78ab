"""The refined output head."""

import pytest
import torch

import fp8linear as fl

from ..engines import checkpoints as c
from . import models

pytestmark = pytest.mark.sglang


def assert_refined(model):
    head, x = getattr(model, "lm_head", model.model.embed_tokens), torch.randn(3, 256, dtype=torch.bfloat16)
    logits, exact = model.logits_processor._compute_lm_head(x, head), x.float() @ head.weight.float().T
    likeliest = exact.topk(4).indices
    assert (logits.dtype, logits.shape) == (torch.bfloat16, exact.shape)
    torch.testing.assert_close(logits.gather(1, likeliest).float(), exact.gather(1, likeliest), rtol=2**-8, atol=0)
    unrounded = model.logits_processor._compute_lm_head(x, head, out=torch.empty_like(exact))
    torch.testing.assert_close(unrounded.gather(1, likeliest), exact.gather(1, likeliest))
    assert models.distance(exact.bfloat16(), exact) * 2 < models.distance(logits, exact) < 0.02


@pytest.mark.parametrize("family", ["large_head", "large_tied_head"])
def test_the_likeliest_logits_are_exact_and_follow_an_update(sglang, stored, log, family):
    with sglang.as_rank(1, 2):
        model = sglang.load(stored(family, "fp8-native")[0], head="refined")
        assert "the output head is refined" in log()
        assert_refined(model)
        sglang.update(model, c.read(stored(family, "fp8-native", 1)[0])[1])
        assert_refined(model)


def test_it_is_refined_only_where_that_pays_and_is_allowed(sglang, stored):
    folder, _ = stored("qwen3", "fp8-native")
    assert "_compute_lm_head" not in vars(sglang.load(folder).logits_processor)
    invariant = sglang.get_exec().deterministic.override(enable_deterministic_inference=True)
    with invariant, pytest.raises(fl.Error, match="must not depend on the batch"):
        sglang.load(folder, head="refined", strict=True)
