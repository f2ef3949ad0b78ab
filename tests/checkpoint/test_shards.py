"""Our safetensors reader and writer against the library's."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file

import fp8linear as fl
from fp8linear.checkpoint.folder.shards import DTYPES, ShardWriter, Spec, read_header
from fp8linear.checkpoint.read.reader import open_checkpoint

from .models import same_bits, write_checkpoint
from .test_dialects import BLOCK, stored_weight


@st.composite
def _tensor(draw):
    spec = Spec(draw(st.sampled_from(list(DTYPES.values()))), tuple(draw(st.lists(st.integers(0, 4), max_size=3))))
    if not spec.size:
        return torch.empty(spec.shape, dtype=spec.dtype)
    content = torch.tensor(list(draw(st.binary(min_size=spec.size, max_size=spec.size))), dtype=torch.uint8)
    return (content % 2 if spec.dtype == torch.bool else content).view(spec.dtype).view(spec.shape)


TENSORS = st.dictionaries(st.text('ab.0é"\\', min_size=1, max_size=8), _tensor(), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("shard") / "model.safetensors"


@given(tensors=TENSORS)
def test_we_read_what_the_library_writes(file, tensors):
    file.write_bytes(save(tensors))
    assert same_bits({name: tensor.read() for name, tensor in read_header(file).items()}, tensors)


@given(tensors=TENSORS, cut=st.integers(0, 5))
def test_the_library_reads_what_we_write_in_pieces(file, tensors, cut):
    with file.open("wb") as stream:
        writer = ShardWriter(stream, {name: Spec(t.dtype, tuple(t.shape)) for name, t in tensors.items()})
        for piece in (slice(cut), slice(cut, None)):
            for name, tensor in tensors.items():
                writer.append(name, tensor.flatten()[piece])
        writer.finish()
    assert same_bits(load_file(file), tensors)


@given(tensors=TENSORS, data=st.data())
def test_a_file_cut_anywhere_is_refused(file, tensors, data):
    whole = save(tensors)
    file.write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    with pytest.raises(fl.Error, match=r"model\.safetensors: truncated"):
        read_header(file)


@given(tensors=TENSORS, data=st.data())
def test_a_damaged_header_is_refused_only_if_the_library_refuses_it(file, tensors, data):
    whole = save(tensors)
    place = data.draw(st.integers(0, 7 + int.from_bytes(whole[:8], "little")))
    for byte in (data.draw(st.integers(0, 255)), whole[place], ord("z")):
        file.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            expected = load_file(file)
        except SafetensorError:
            with pytest.raises(fl.Error, match=r"model\.safetensors"):
                read_header(file)
        else:
            assert same_bits({name: tensor.read() for name, tensor in read_header(file).items()}, expected)


@given(shards=st.lists(st.integers(0, 2), min_size=4, max_size=4))
def test_scales_may_lie_in_any_shard(tmp_path_factory, shards):
    weights = {name: stored_weight("fp8 block", 130, 200) for name in "ab"}
    tensors = {f"{name}.weight": w[0] for name, w in weights.items()}
    tensors |= {f"{name}.weight_scale_inv": w[1] for name, w in weights.items()}
    folder = write_checkpoint(tmp_path_factory.mktemp("sharded"), tensors, BLOCK)
    (folder / "model.safetensors").unlink()
    places = {name: f"part{shard}.safetensors" for name, shard in zip(tensors, shards, strict=True)}
    for shard in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for name, (_, _, expected) in weights.items():
        assert torch.equal(open_checkpoint(folder).weights[f"{name}.weight"].read().dequantize(), expected)
