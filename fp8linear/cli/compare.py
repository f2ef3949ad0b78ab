from pathlib import Path
from typing import Annotated

import typer

from ..checkpoint.files import locate
from .output import Device, Json, print_json, print_rows, progress_bar


def compare(
    original: Annotated[str, typer.Argument(help="The original model's folder or Hub id.")],
    quantized: Annotated[str, typer.Argument(help="The quantized model's folder or Hub id.")],
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="A text to use in place of the built-in.")] = None,
    json: Json = False,
    device: Device = "auto",
) -> None:
    """Measure how far a quantized model's predictions lie from the original's."""
    from ..integrations.transformers.comparison import compare_models, load_for_comparison, read_text
    from ..integrations.transformers.text import load_tokenizer, quiet

    quiet()
    content = read_text(text)
    folders = locate(original), locate(quantized)
    first, second = (load_for_comparison(folder, device) for folder in folders)
    tokens = load_tokenizer(folders[0])(content)["input_ids"]
    with progress_bar("Comparing") as progress:
        (result,) = compare_models(first, [second], tokens, progress)
    if json:
        print_json(result)
        return
    print_rows(
        [
            ("Tokens", f"{result.tokens:,} of {text or 'the built-in text'}"),
            ("Path", result.path),
            ("KL divergence", f"{result.kl:.5f} nats a token"),
            ("Top-1 agreement", f"{result.top1_agreement:.2%}"),
            ("Perplexity", f"{result.original_perplexity:.3f} original, {result.quantized_perplexity:.3f} quantized"),
        ]
    )
