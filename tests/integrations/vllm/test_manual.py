"""vLLM takes the manual's commands, and the plugin their options."""

from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ...support.docs import check_options, commands


def test_the_commands_are_accepted(monkeypatch):
    monkeypatch.setattr(current_platform, "device_type", "cpu")  # the parser wants one for its defaults
    parser = make_arg_parser(FlexibleArgumentParser())
    for words in commands("vllm", "serve"):
        asked = parser.parse_args(words)
        assert asked.quantization == "fp8linear"
        check_options(asked.hf_overrides, "vllm")
