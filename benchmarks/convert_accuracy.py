"""How much the converter's scale search lowers the KL divergence from the original model.

    python benchmarks/convert_accuracy.py [--model ID] [--tokens N] [--text FILE] [--device cpu]

The default text is the Python language reference that ships with the interpreter (`pydoc_data`), which is long enough
and needs no download. On a CPU this runs on the reference path, and takes some minutes.
"""

import argparse
import platform
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from fp8linear.checkpoint.convert import convert
from fp8linear.checkpoint.folder.sources import locate
from fp8linear.integrations.transformers.comparison import (
    causal_windows,
    compare_models,
    load_for_comparison,
    read_text,
)
from fp8linear.integrations.transformers.text import load_tokenizer, quiet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    quiet()
    source = locate(options.model)
    words = (word for topic in sorted(topics) for word in topics[topic].split())
    text = read_text(options.text) if options.text else " ".join(words)
    tokens = load_tokenizer(source)(text)["input_ids"][: options.tokens + 1]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"amax / 448": Path(scratch, "plain"), "searched": Path(scratch, "searched")}
        for label, folder in folders.items():
            convert(source, folder, search=label == "searched", device=options.device)
        original, *others = (load_for_comparison(folder, options.device) for folder in (source, *folders.values()))
        results = compare_models(original, others, causal_windows([original], tokens))

    print(f"{options.model}, {results[0].tokens} tokens of {options.text or 'Python ' + platform.python_version()}")
    print(f"path {results[0].path}, original perplexity {results[0].original_perplexity:.3f}")
    for label, result in zip(folders, results, strict=True):
        print(
            f"{label:12} KL {result.kl:.5f} ({result.loss / results[0].loss:.3f}×)  "
            f"top-1 {result.top1_agreement:.2%}  perplexity {result.quantized_perplexity:.3f}"
        )


if __name__ == "__main__":
    main()
