"""A conversion's bytes depend neither on its threads nor on when its source changes."""

import os

import pytest
import torch
from safetensors.torch import save

import fp8linear as fl
from fp8linear.checkpoint.convert import convert, transcode

from .folders import content
from .models import write_checkpoint


@pytest.fixture
def tensors(monkeypatch):
    """Matrices of several strips each, and a stack of K×N experts."""
    monkeypatch.setattr(transcode, "strip_elements", lambda device, workers: 1)
    shapes = {f"layers.{layer}.mlp.up_proj.weight": (300, 130) for layer in range(3)}
    shapes |= {"mlp.experts.gate_up_proj": (3, 128, 512), "mlp.experts.down_proj": (3, 256, 128), "norm.weight": (7,)}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


@pytest.mark.parametrize("scheme", ["fp8-block", "int8-rotated", "mxfp8"])
def test_any_number_of_workers_writes_the_same_files(tmp_path, tensors, scheme):
    source, threads = write_checkpoint(tmp_path / "in", tensors), torch.get_num_threads()
    one, many = (
        convert(source, tmp_path / str(workers), scheme, workers=workers, shard_bytes=50_000, device="cpu")
        for workers in (1, 7)
    )
    assert content(one.dest) == content(many.dest)
    assert one.errors == many.errors
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("change", ["longer header", "same size and time"])
@pytest.mark.parametrize("when", [0.0, 1.0])
def test_a_source_that_is_saved_again_during_a_run_is_refused(tmp_path, tensors, change, when):
    file = write_checkpoint(tmp_path / "in", tensors) / "model.safetensors"
    before = file.stat()
    others = {name: -tensor for name, tensor in tensors.items()}

    def save_again(done, total):
        if done >= when * total and others:
            with file.open("r+b") as stream:
                stream.write(save(others, {"note": "x" * 64} if change == "longer header" else None))
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
            others.clear()

    with pytest.raises(fl.Error, match="the file changed while it was read"):
        convert(file.parent, tmp_path / "out", progress=save_again, device="cpu")
    assert not (tmp_path / "out").exists()
    assert convert(file.parent, tmp_path / "out", device="cpu").resumed_shards == 0
