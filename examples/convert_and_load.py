"""Convert a model to blockwise FP8 on disk, then load it with its weights kept in 8 bits.

python examples/convert_and_load.py HuggingFaceTB/SmolLM2-135M-Instruct smollm2-fp8
"""

import sys

import fp8linear as fl
from fp8linear.checkpoint.convert import convert

if len(sys.argv) != 3:
    sys.exit(__doc__)
source, dest = sys.argv[1:]

result = convert(source, dest, "fp8-block")
print(f"{result.source_bytes:,} bytes became {result.dest_bytes:,}")
for warning in result.warnings:
    print("warning:", warning)

model = fl.load_model(dest)
print(next(module for module in model.modules() if isinstance(module, fl.QuantLinear)))
print(f"To see what this costs in accuracy: fp8linear compare {source} {dest}")
