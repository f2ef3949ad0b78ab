"""vLLM's parallel layers in real gloo groups on loopback, against the unsharded layer."""

import multiprocessing
import pickle
import time
from types import SimpleNamespace

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader

import fp8linear as fl
from fp8linear.integrations.vllm.experts.choice import agreed
from fp8linear.integrations.vllm.loader import loader_class, watched

from .harness import OneLayer, dialect_config, process_group, stored
from .models import CPU_ONLY
from .pieces import assert_product, split_layer

WIDTH, OTHER = 168, 200


def check_rank(config, store, rank, size):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with process_group(store, rank, size):
        for kind, settings in [("column", {"gather_output": True}), ("gate_up", {}), ("qkv", {})]:
            spec, weights, rows, _ = split_layer(kind, size, rank, OTHER, WIDTH, 1 if size % 2 else 2, **settings)
            x = torch.randn(5, OTHER).bfloat16()
            rows = [slice(None)] if settings else rows
            whole = torch.cat([w.dequantize(torch.float64)[r] for w, r in zip(weights.values(), rows, strict=True)])
            inputs = fl.quantize(x, "fp8-block", block=(1, 128)).dequantize(torch.float64)
            assert_product(OneLayer(spec, config).load(stored(**weights))(x), inputs, whole)

        # A rank scales its own part of a group of inputs. Inputs of ±1 and 0 are exact under any such scale.
        spec, weights, _, _ = split_layer("row", size, rank, OTHER, WIDTH, input_is_parallel=False, bias=True)
        x, bias = torch.randint(-1, 2, (5, WIDTH * size)).float(), torch.randn(OTHER).bfloat16().float()
        spec[3]["params_dtype"] = torch.float32
        out = OneLayer(spec, config).load(stored(**weights) | {"proj.bias": bias})(x)
        torch.testing.assert_close(out, x @ weights["proj"].dequantize().T + bias, rtol=1e-5, atol=1e-4)

        with set_current_vllm_config(config):  # one rank's objection to our experts is that of all
            moe = SimpleNamespace(tp_size=size, ep_size=1)
            assert [agreed(moe, own) for own in ("", "slower" * (rank == 1))] == ["", "slower"]


def check_loaders(pickled_config):
    assert loader_class("auto") is DefaultModelLoader
    pickle.loads(pickled_config)
    assert loader_class("auto") is watched(DefaultModelLoader)


def exit_codes(target, arguments):
    """Runs `target` once for each tuple of `arguments`, in fresh processes that have only registered the plugin."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [f"{__package__}.no_gpu", __name__, "fp8linear.integrations.vllm.config"]
    )  # once for all of them
    processes = [context.Process(target=target, args=each) for each in arguments]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 240
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def test_only_a_process_that_gets_our_config_gets_our_loader():
    assert exit_codes(check_loaders, [(pickle.dumps(dialect_config()),)]) == [0]


@CPU_ONLY
@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_agree_with_the_unsharded_layer(size, tmp_path):
    # Pickled, as it is for vLLM's own workers. The cached config would bring along an earlier test's FP8LINEAR_PATH.
    shared = (dialect_config(), tmp_path / "store")
    assert exit_codes(check_rank, [(*shared, rank, size) for rank in range(size)]) == [0] * size
