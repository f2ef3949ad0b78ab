"""A vLLM worker that lets all the ranks of an engine use one GPU. It is for checking results, not speed.

NCCL refuses two ranks on one GPU, so they talk through gloo, which reduces and broadcasts GPU tensors but sends only
CPU ones.
"""

from vllm.distributed import get_pp_group
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class SharedCardWorker(Worker):
    def init_device(self):
        self.local_rank, current_platform.dist_backend = 0, "gloo"
        super().init_device()
        stages = get_pp_group()
        send = stages.isend_tensor_dict

        def send_from_cpu(tensors, *more, **others):
            return send({name: tensor.cpu() for name, tensor in tensors.items()}, *more, **others)

        stages.isend_tensor_dict = send_from_cpu
