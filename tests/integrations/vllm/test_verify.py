"""What `fp8linear verify` asks of vLLM, on its real layers and its real command line."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from fp8linear.bench.verify import probe, server

from ..engines.checkpoints import QWEN3_MOE, random_model
from .models import CPU_ONLY
from .whole import build

pytestmark = CPU_ONLY


def worker_with(model):
    worker = probe.Extension()
    worker.model_runner = SimpleNamespace(get_model=lambda: model, model_memory_usage=1)
    return worker


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("mixture"), QWEN3_MOE | {"num_hidden_layers": 1, "mlp_only_layers": []})


def test_it_names_what_serves_each_kind_of_layer(mixture):
    options = {"scheme": "int8-rotated", "block": "channel", "ignore": ["o_proj"], "experts": "fp8linear"}
    ours = "fp8linear int8-rotated (channel) on reference"
    found = probe.count_layers(2 * [worker_with(build(mixture, options)).fp8linear_describe()])
    assert found["Linear layers"] == {ours: 1, "UnquantizedLinearMethod": 2}  # with the router
    assert (found["Experts"], sum(found["Output head"].values())) == ({ours: 1}, 1)


@torch.no_grad()
def test_the_control_rounds_a_real_layer(source):
    model = build(source, {"ignore": ["qkv_proj"]})
    layer = model.model.layers[0].self_attn.qkv_proj
    x = torch.randn(64, layer.input_size, dtype=layer.weight.dtype)
    before = layer(x)[0].float()
    worker_with(model).fp8linear_add_rounding()
    assert 0.03 < (layer(x)[0] - before).norm() / before.norm() < 0.045


@pytest.fixture
def serve_parser(monkeypatch):
    monkeypatch.setattr("vllm.platforms.current_platform.device_type", "cpu")
    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def test_a_deployments_arguments_become_private(serve_parser):
    deployed = "--host 0.0.0.0 --api_key a b -tp 2 --ssl-keyfile=k --kv-events-config.endpoint tcp -O2 --max-logprobs 1"
    deployed += " -dpa 192.0.2.1 --master-addr 192.0.2.1 --ec-transfer-config.ec_port 1 --tool-serv demo"
    words = server.command_for("model", server.private_arguments(deployed.split()), Path("socket"))
    found = serve_parser.parse_args(words[1:])
    assert (found.uds, found.host, found.tensor_parallel_size, found.max_logprobs) == ("socket", "127.0.0.1", 2, 20)
    assert (found.api_key, found.ssl_keyfile, found.kv_events_config) == (None, None, None)
    assert (found.data_parallel_address, found.master_addr) == (None, "127.0.0.1")
    assert (found.ec_transfer_config, found.tool_server) == (None, None)


def test_an_engine_does_not_offer_its_weights_to_peers():
    """vLLM would listen for them on every interface."""
    assert server.private_arguments(["--model-share-config", "{}", "-tp", "2"]) == ["-tp", "2"]


def test_no_other_option_is_taken_for_an_abbreviation(serve_parser):
    names = {name[2:] for name in serve_parser._option_string_actions if name.startswith("--")}
    refused = {"nnodes", "data-parallel-size", "config", "model", "worker-extension-cls"}
    for name in names - refused - {*server._OUTWARD}:
        assert server.private_arguments([f"--{name}"]) == [f"--{name}"]
