import sys
from typing import Annotated

import typer

from ..api import load_model
from ..checkpoint.files import locate
from ..quant.schemes import SCHEMES
from .output import Device, warn


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder or Hub id.")],
    prompt: Annotated[
        str, typer.Option(help="A chat message, or for a model with no chat template a text to continue.")
    ],
    scheme: Annotated[
        str | None, typer.Option(help=f"Quantize a 16-bit model as it loads: {', '.join(SCHEMES)}.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 64,
    device: Device = "auto",
) -> None:
    """Print a model's greedy reply to a prompt."""
    from ..integrations.transformers import comparison, text

    text.quiet()
    folder = locate(model)
    loaded = load_model(folder, device=device, scheme=scheme)
    reply = text.generate_text(loaded, text.load_tokenizer(folder), prompt, max_new_tokens)
    if quantization := getattr(loaded.config, "quantization_config", None):
        print(f"{quantization.scheme} on {loaded.device}, path {comparison.paths_of(loaded)}", file=sys.stderr)
    else:
        warn("the model is not quantized and runs in 16 bits; add --scheme fp8-block to quantize it")
    print(reply)
