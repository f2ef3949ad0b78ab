"""For seeing `verify` fail on a GPU: `--worker-cls tests.cli.stand_in.spoiled.SpoiledWorker` among vLLM's arguments."""

from vllm.v1.worker.gpu_worker import Worker


class SpoiledWorker(Worker):
    """Flips the top bit of the middle `down_proj`'s codes. Stock vLLM has no layer of ours, and stays sound."""

    def load_model(self, **options):
        super().load_model(**options)
        layers = self.get_model().named_modules()
        ours = [layer for name, layer in layers if name.endswith("down_proj") and hasattr(layer, "fp8linear_weight")]
        if ours:
            ours[len(ours) // 2].fp8linear_weight.packed().codes.data.bitwise_xor_(0x80)
