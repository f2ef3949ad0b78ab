"""How far a quantized model's outputs lie from the original's."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.devices import choose_device
from ...checkpoint.folder.files import Source, file_errors, first_line
from ...checkpoint.read.reader import open_checkpoint
from ...errors import Error
from ...nn.state import plain_state, quantized_weights
from .config import Fp8LinearConfig
from .loading import load
from .text import check_tokens, context_length

WINDOW = 512
"""The text is cut into windows of at most this many tokens, and each is run with no memory of the last."""

_ONLY_TEXT = "compare models that read text"
_TEXT_LIMIT = 100_000_000
_POSITIONS_AT_ONCE = 64  # bounds the FP32 log-probabilities, which have a column for every word of the vocabulary

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Comparison:
    """A measure that does not apply to the kind of model is None."""

    tokens: int  # the predictions that were compared, or an encoder's inputs
    kl: float | None  # mean KL(original ‖ quantized), in nats a token
    top1_agreement: float | None
    original_perplexity: float | None
    quantized_perplexity: float | None
    path: str  # on which the quantized model ran
    output_error: float | None = None  # ‖quantized − original‖ / ‖original‖, for encoders and encoder-decoders

    @property
    def loss(self) -> float:
        """The measure to rank by."""
        return self.kl if self.kl is not None else self.output_error or 0.0


@dataclass(frozen=True)
class Window:
    inputs: Tensor
    targets: Tensor | None  # what a model that generates is to predict

    def run(self, model: Any) -> Tensor:
        """The model's logits, or an encoder's first output, as one row for each token or for the whole window."""
        ids = self.inputs[None].to(model.device)
        arguments: dict[str, Any] = {"use_cache": False} if model.can_generate() else {}
        if model.config.is_encoder_decoder:  # the decoder is asked to repeat the text
            start = getattr(model.config, "decoder_start_token_id", None) or model.config.pad_token_id or 0
            arguments["decoder_input_ids"] = torch.cat([ids.new_tensor([[start]]), ids[:, :-1]], dim=1)
        try:
            output = model(input_ids=ids, return_dict=True, **arguments)[0]
        except torch.OutOfMemoryError:
            raise Error(f"the comparison does not fit on {model.device}; free some memory or choose another") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise Error(
                f"a {type(model).__name__} does not run on text alone ({first_line(error)}); {_ONLY_TEXT}"
            ) from None
        return output.reshape(-1, output.shape[-1])


def read_text(file: Path | None) -> str:
    """A text file's content, or the built-in sample."""
    if file is None:
        return resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8")
    with file_errors(file), file.open("rb") as stream:
        data = stream.read(_TEXT_LIMIT + 1)
    if len(data) > _TEXT_LIMIT:
        raise Error(f"{file}: past the limit of {_TEXT_LIMIT:,} bytes for a text; pass a part of it")
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{file}: byte {error.start} is not UTF-8; save the text as UTF-8") from None
    return text.replace("\r\n", "\n")


def paths_of(model: torch.nn.Module) -> str:
    return ", ".join(sorted({held.layers[0].path for held in quantized_weights(model).values()})) or "unquantized"


def stored_size(model: Any, dtype: torch.dtype) -> int:
    """The bytes of the model's weights in a checkpoint whose unquantized tensors are of `dtype`."""
    plain = set(plain_state(model, keep_vars=True).values())
    weights = (layer.quantized() for held in quantized_weights(model).values() for layer in held.layers)
    return sum(t.numel() for t in plain) * dtype.itemsize + sum(w.codes.nbytes + w.scales.nbytes for w in weights)


def load_for_comparison(folder: Source, device: str) -> Any:
    """In BF16 on a GPU. In FP32 on a CPU, most of which multiply BF16 far more slowly."""
    place = choose_device(device)
    dtype = torch.float32 if place.type == "cpu" else torch.bfloat16
    model = load(folder, open_checkpoint(folder), Fp8LinearConfig(), place, dtype)
    if model.main_input_name != "input_ids":
        raise Error(f"a {type(model).__name__} reads {model.main_input_name}; {_ONLY_TEXT}")
    return model.requires_grad_(False)


def twin(model: Any) -> Any:
    """A copy that shares the model's tensors, so that quantizing it costs only the memory of the 8-bit weights."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def text_windows(models: Sequence[Any], tokenizer: Any, text: str) -> list[Window]:
    """The text as these models read it. Each window of an encoder has the special tokens that it was trained with."""
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if _is_causal(models[0]) or len(tokens) <= tokenizer.num_special_tokens_to_add():
        return causal_windows(models, tokens if _is_causal(models[0]) else [])
    size = min(_window_size(models, tokens), tokenizer.model_max_length)
    cuts = tokenizer(text, truncation=True, max_length=size, return_overflowing_tokens=True)["input_ids"]
    rows = map(torch.tensor, cuts if isinstance(cuts[0], list) else [cuts])
    return [Window(ids, ids if models[0].can_generate() else None) for ids in rows]


def causal_windows(models: Sequence[Any], tokens: list[int]) -> list[Window]:
    if len(tokens) < 2:
        raise Error(f"the text has {len(tokens)} tokens; pass a longer one")
    ids, size = torch.tensor(tokens), _window_size(models, tokens)
    return [*map(Window, ids[:-1].split(size), ids[1:].split(size))]


def _window_size(models: Sequence[Any], tokens: list[int]) -> int:
    for model in models:
        check_tokens(model, torch.tensor(tokens))
    return min(WINDOW, *(context_length(model) or WINDOW for model in models))


def _is_causal(model: Any) -> bool:
    return model.can_generate() and not model.config.is_encoder_decoder


@torch.no_grad()
def compare_models(
    original: Any, others: Sequence[Any], windows: Sequence[Window], progress: Progress | None = None
) -> list[Comparison]:
    """Each of `others` against `original`, on the same windows."""
    count, done = sum(len(window.inputs) for window in windows), 0
    sums, squares = torch.zeros(len(others), 4, dtype=torch.float64), torch.zeros(len(others), 2, dtype=torch.float64)
    for window in windows:
        expected = window.run(original)
        for model, total, square in zip(others, sums, squares, strict=True):
            actual = window.run(model).to(expected.device)
            if actual.shape != expected.shape:
                raise Error("the models differ in the size of their vocabulary or outputs; pass two forms of one model")
            if not _is_causal(original):
                square += torch.stack([(actual.float() - expected).norm(), expected.float().norm()]).square().cpu()
            if window.targets is not None:
                parts = (t.to(expected.device).split(_POSITIONS_AT_ONCE) for t in (expected, actual, window.targets))
                for piece in zip(*parts, strict=True):
                    total += _sums(*piece).cpu()
        done += len(window.inputs)
        if progress is not None:
            progress(done, count)
    if not (sums.isfinite().all() and squares.isfinite().all()):
        raise Error("a model's predictions hold NaN or infinity; `fp8linear convert` names any NaN weight")
    sums /= count
    sums[:, 2:].exp_()
    results = []
    for model, (kl, agreement, before, after), (wrong, whole) in zip(others, sums.tolist(), squares, strict=True):
        error = None if _is_causal(original) else float((wrong / whole).nan_to_num().sqrt())
        if not original.can_generate():
            kl = agreement = None
        if not _is_causal(original):  # repeating a text is no task that an encoder-decoder's perplexity describes
            before = after = None
        results.append(Comparison(count, kl, agreement, before, after, paths_of(model), error))
    return results


def _sums(original: torch.Tensor, quantized: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    p, q = original.float().log_softmax(-1), quantized.float().log_softmax(-1)
    kl = torch.where(p == -math.inf, 0.0, p.exp() * (p - q)).sum(-1)
    losses = (-log_probabilities.gather(1, targets[:, None])[:, 0] for log_probabilities in (p, q))
    return torch.stack([kl, (p.argmax(-1) == q.argmax(-1)).float(), *losses]).double().sum(1)
