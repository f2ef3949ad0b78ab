"""Lets a whole vLLM engine score texts on a CPU. Import it first, in a process of its own.

The engine, the model and its loader are vLLM's. The worker is a stand-in, which attends in plain PyTorch with no cache.
"""

import tempfile

import pytest
import torch
from vllm import platforms
from vllm.platforms.interface import Platform, PlatformEnum


class CpuPlatform(Platform):
    _enum, device_name, device_type, dist_backend = PlatformEnum.OOT, "cpu", "cpu", "gloo"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return 8 << 30

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__name__}.Worker"
        config.compilation_config.mode = 0
        config.compilation_config.custom_ops = ["none"]
        config.scheduler_config.async_scheduling = False

    @classmethod
    def update_block_size_for_backend(cls, *_, **__):
        pass


platforms._current_platform = CpuPlatform()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.v1.outputs import LogprobsTensors, ModelRunnerOutput  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase  # noqa: E402

from .harness import process_group  # noqa: E402
from .models import use_plain_attention  # noqa: E402


class Worker(WorkerBase):
    def init_device(self):
        use_plain_attention(pytest.MonkeyPatch())
        self.folder = tempfile.TemporaryDirectory()
        self.group = process_group(f"{self.folder.name}/store")
        self.group.__enter__()

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def get_supported_tasks(self):
        return ("generate",)

    def _nothing(self, *_):
        pass

    set_kv_cache_layout = initialize_from_config = notify_kv_cache_ready = reset_mm_cache = _nothing
    get_kv_connector_handshake_metadata = _nothing

    @torch.no_grad()
    def execute_model(self, step):
        """Each request is a whole prompt, which asks for its log-probabilities and one more token."""
        scores, sampled = {}, []
        for request in step.scheduled_new_reqs:
            tokens = torch.tensor(request.prompt_token_ids)
            rows = self.model.compute_logits(self.model(tokens, torch.arange(len(tokens)))).float().log_softmax(-1)
            ids = torch.cat([tokens[1:, None], rows[:-1].topk(request.sampling_params.prompt_logprobs).indices], 1)
            values = rows[:-1].gather(1, ids)
            scores[request.req_id] = LogprobsTensors(ids, values, (rows[:-1] >= values[:, :1]).sum(1))
            sampled.append([int(rows[-1].argmax())])
        return ModelRunnerOutput(req_ids=list(scores), sampled_token_ids=sampled, prompt_logprobs_dict=scores)
