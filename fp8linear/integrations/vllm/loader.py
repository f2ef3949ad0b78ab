"""vLLM's default loader, made to name a missing or misshapen tensor that belongs to none of our layers."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls, register_model_loader

from ...errors import Error
from . import NAME
from .missing import Inventory

_FORMAT = "auto"


@cache
def take_over_default_format() -> None:
    """Called only in a process that meets our flag. Another plugin's loader keeps its place."""
    if get_model_loader_cls(LoadConfig(load_format=_FORMAT)) is DefaultModelLoader:
        register_model_loader(_FORMAT)(CheckingLoader)


class CheckingLoader(DefaultModelLoader):
    """Checks the first load of a model served under our flag. All else is left to the default loader."""

    enable_weights_track: bool | None
    _inventory: Inventory | None = None
    _arriving: str | None = None

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        from . import fusion

        fusion.install(vllm_config)  # the Transformers back end sets up its compiler before it builds any of our layers
        model = super().create_model(vllm_config, model_config, prefix)
        is_draft = model_config.runner_type == "draft" or model_config is not vllm_config.model_config
        # A draft borrows tensors after it has loaded. A user who has set vLLM's own check gets that, or none.
        if model_config.quantization == NAME and not is_draft and self.enable_weights_track is None:
            self._inventory = Inventory(model, model_config)
        if vllm_config.weight_transfer_config is not None:  # its sparse_disk engine refuses a subclass
            register_model_loader(_FORMAT)(DefaultModelLoader)
        return model

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        if self._inventory is None:
            return super().load_weights(model, model_config)
        self.enable_weights_track = True  # so that vLLM passes on the names that the model says it has loaded
        try:
            super().load_weights(model, model_config)
        except (AssertionError, RuntimeError) as error:
            if self._arriving is None or not (isinstance(error, AssertionError) or "must match the size" in str(error)):
                raise
            raise Error(
                f"vLLM stopped at {self._arriving}: {str(error) or 'it does not fit the model'}; "
                "if the config and the weights disagree, download or convert the model again"
            ) from error
        finally:
            self._inventory = self.enable_weights_track = None

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().get_all_weights(model_config, model):
            self._arriving = f"{name}, of shape {tuple(tensor.shape)}"
            yield name, tensor
            self._arriving = None

    def track_weights_loading(self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False) -> None:
        if self._inventory is None:
            super().track_weights_loading(model, loaded_weights, quantized)
        elif loaded_weights is not None:  # some models do not say
            self._inventory.check(model, loaded_weights)
