"""Put a diffusers model on 8-bit layers without ever holding it in 16 bits. Needs `pip install diffusers accelerate`.

python examples/diffusion_transformer.py                # a small random Flux, which needs no download
python examples/diffusion_transformer.py black-forest-labs/FLUX.1-schnell flux-fp8 "a walrus on a bicycle"

With a pipeline, a folder for its 8-bit transformer and a prompt, it writes image.png.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import torch

import fp8linear as fl
from fp8linear.checkpoint.convert import convert


def load_in_8_bits(pipeline: str | Path, dest: str | Path) -> Any:
    """Convert the pipeline's transformer on disk, one tensor at a time, and fill an empty model from the result."""
    convert(pipeline, dest, "fp8-block", subfolder="transformer")  # or: fp8linear convert --subfolder transformer
    config = diffusers.FluxTransformer2DModel.load_config(dest)
    with accelerate.init_empty_weights():
        model = diffusers.FluxTransformer2DModel.from_config(config)
    return fl.load_weights(model, dest).eval()  # onto a GPU if there is one


def draw(source: str, dest: str, prompt: str) -> None:
    transformer = load_in_8_bits(source, dest)
    pipeline = diffusers.FluxPipeline.from_pretrained(source, transformer=transformer, dtype=transformer.dtype)
    pipeline.to(transformer.device)
    pipeline(prompt, num_inference_steps=4, guidance_scale=0.0).images[0].save("image.png")


@torch.no_grad()
def compare_on_a_small_model() -> None:
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 128, "pooled_projection_dim": 128}
    original: Any = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    original.bfloat16().eval()
    with tempfile.TemporaryDirectory() as scratch:
        original.save_pretrained(Path(scratch, "pipeline", "transformer"))
        model = load_in_8_bits(Path(scratch, "pipeline"), Path(scratch, "fp8"))
    print(model.transformer_blocks[0].attn.to_q)

    shapes = {"hidden_states": (1, 16, 64), "encoder_hidden_states": (1, 8, 128), "pooled_projections": (1, 128)}
    shapes_of_positions = {"timestep": (1,), "img_ids": (16, 3), "txt_ids": (8, 3)}
    inputs = {
        name: torch.rand(shape).to(model.device, model.dtype) for name, shape in (shapes | shapes_of_positions).items()
    }
    actual, expected = (each(**inputs).sample.float() for each in (model, original.to(model.device)))
    print(f"One denoising step differs from the original's by {(actual - expected).norm() / expected.norm():.1%}")


if len(sys.argv) == 1:
    compare_on_a_small_model()
elif len(sys.argv) == 4:
    draw(*sys.argv[1:])
else:
    sys.exit(__doc__)
