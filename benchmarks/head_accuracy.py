"""How far each kind of output head is from the exact logits of a language model's BF16 hidden states and weight.

It fails unless the refined head's KL divergence is at most that of BF16 logits, and its best token is always the exact
one. On a CPU the heads run in plain PyTorch, which rounds as the kernels do.

    python benchmarks/head_accuracy.py [--model HUB_ID_OR_FOLDER] [--text FILE] [--device cuda]
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

import fp8linear as fl
from fp8linear.integrations.transformers.comparison import read_text
from fp8linear.ops.head import most_tokens
from fp8linear.quant.schemes import MOST_TOKENS_BY_BLOCK

_WINDOW, _LIKELY = 512, 5


class Errors(NamedTuple):
    kl: float
    other_best: int  # tokens
    likely: float  # the root mean square error of the likeliest logits
    any: float  # and of all


def errors(head: Callable[[Tensor], Tensor], batch: int, hidden: Tensor, weight: Tensor) -> Errors:
    rows, weight = [], weight.double()
    for x in hidden.split(batch):
        exact, logits = x.double() @ weight.T, head(x).double()
        wanted, squares = exact.log_softmax(1), (logits - exact).square()
        kl = (wanted.exp() * (wanted - logits.log_softmax(1))).sum(1)
        likely = squares.gather(1, exact.topk(_LIKELY).indices).mean(1)
        rows.append(torch.stack([kl, logits.argmax(1) != exact.argmax(1), likely, squares.mean(1)], 1))
    means = torch.cat(rows).mean(0).tolist()
    return Errors(means[0], round(means[1] * len(hidden)), means[2] ** 0.5, means[3] ** 0.5)


@torch.inference_mode()
def compare(plain: nn.Linear, hidden: Tensor) -> bool:
    """Prints the table. Batches up to `MOST_TOKENS_BY_BLOCK` are quantized more finely than larger ones."""
    most, refined = most_tokens(*plain.weight.shape), fl.RefinedHead.from_linear(plain)
    few = min(most, MOST_TOKENS_BY_BLOCK)
    heads: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
        "BF16 logits": (lambda x: (x.float() @ plain.weight.float().T).bfloat16(), most),
        "int8-rotated": (fl.RotatedInt8Linear.from_linear(plain, block="channel"), few),
        **{f"refined, batch {batch}": (refined, batch) for batch in (few, most)},
    }
    print(f"{'':20}{'KL':>10}{'other best':>12}{f'error, best {_LIKELY}':>15}{'error, all':>12}")
    found = []
    for name, (head, batch) in heads.items():
        found.append(each := errors(head, batch, hidden, plain.weight))
        print(f"{name:20}{each.kl:10.6f}{each.other_best:12}{each.likely:15.4f}{each.any:12.4f}", flush=True)
    return all(each.kl <= found[0].kl and not each.other_best for each in found[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default the sample that `fp8linear compare` uses")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    model = fl.load_model(arguments.model, device=arguments.device, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(arguments.model)(read_text(arguments.text), verbose=False).input_ids
    with torch.inference_mode():
        windows = torch.tensor([tokens], device=arguments.device).split(_WINDOW, 1)
        hidden = torch.cat([model.base_model(ids).last_hidden_state[0] for ids in windows]).bfloat16()
    print(f"{arguments.model}, {len(hidden)} tokens")
    if not compare(model.get_output_embeddings().bfloat16(), hidden):
        raise SystemExit("the refined head is further from the exact logits than it should be")


if __name__ == "__main__":
    main()
