import sys
from typing import Annotated

import typer

from ..api import load_model
from ..checkpoint.folder.sources import locate
from ..nn.state import quantized_weights
from ..quant.schemes import SCHEMES
from .output import BlockText, Device, Revision, Subfolder, parse_block, warn


def generate(
    model: Annotated[str, typer.Argument(help="A model's folder or Hub id.")],
    prompt: Annotated[
        str, typer.Option(help="A chat message, or for a model with no chat template a text to continue.")
    ],
    scheme: Annotated[
        str | None, typer.Option(help=f"Quantize a 16-bit model as it loads: {', '.join(SCHEMES)}.")
    ] = None,
    block: BlockText = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 64,
    device: Device = "auto",
    revision: Revision = None,
    subfolder: Subfolder = None,
) -> None:
    """Print a model's greedy reply to a prompt."""
    from ..integrations.transformers import comparison, text

    text.quiet()
    folder = locate(model, extras=False, revision=revision, subfolder=subfolder)
    loaded = load_model(folder, device=device, scheme=scheme, block=parse_block(block))
    reply = text.generate_text(loaded, text.load_tokenizer(folder), prompt, max_new_tokens)
    if schemes := {held.layers[0].scheme.name for held in quantized_weights(loaded).values()}:
        print(
            f"{' and '.join(sorted(schemes))} on {loaded.device}, path {comparison.paths_of(loaded)}", file=sys.stderr
        )
    else:
        warn("the model is not quantized and runs in 16 bits; add --scheme fp8-block to quantize it")
    print(reply)
