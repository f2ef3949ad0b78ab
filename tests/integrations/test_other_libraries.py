"""diffusers, sentence-transformers, and the Hub's mixin for any module."""

import copy
import sys

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn

import fp8linear as fl
from fp8linear.checkpoint.convert import convert
from fp8linear.integrations.imports import when_imported

from ..checkpoint.models import distance, layers, same_bits
from ..nn.test_replace import MINILM, SENTENCES

FLUX = {
    "in_channels": 16,
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "joint_attention_dim": 48,
    "pooled_projection_dim": 24,
    "axes_dims_rope": (8, 12, 12),
}


@pytest.fixture
def flux():
    return pytest.importorskip("diffusers").FluxTransformer2DModel(**FLUX).bfloat16().eval()


@torch.no_grad()
def denoise(model):
    torch.manual_seed(1)
    inputs = (
        torch.randn(1, 6, 16),
        torch.randn(1, 4, 48),
        torch.randn(1, 24),
        torch.ones(1),
        torch.rand(6, 3),
        torch.rand(4, 3),
    )
    return model(*(tensor.to(model.device, torch.bfloat16) for tensor in inputs)).sample.cpu()


def skeleton_of(model, folder):
    with torch.device("meta"):
        return type(model).from_config(type(model).load_config(folder)).eval()


def test_flux_goes_from_disk_to_8_bits_without_existing_in_16(flux, device, tmp_path):
    flux.save_pretrained(tmp_path / "pipeline" / "transformer")
    convert(tmp_path / "pipeline" / "transformer", tmp_path / "fp8", search=False, device="cpu")
    loaded = fl.load_weights(skeleton_of(flux, tmp_path / "fp8"), tmp_path / "fp8", device=device)
    expected = denoise(flux.to(device))
    fl.quantize_model(flux)
    assert {name for name in layers(flux) if "blocks" in name} <= layers(loaded).keys() <= layers(flux).keys()
    assert loaded.dtype == torch.bfloat16
    assert 0 < distance(denoise(loaded), expected) < 0.1

    fl.save_model(flux, tmp_path / "saved")
    again = fl.load_weights(skeleton_of(flux, tmp_path / "saved"), tmp_path, subfolder="saved", device=device)
    assert torch.equal(denoise(again), denoise(flux))
    with pytest.raises(fl.Error, match="load_weights"):
        fl.load_model(tmp_path / "saved")
    fl.dequantize_model(again).save_pretrained(tmp_path / "plain")
    plain = type(flux).from_pretrained(tmp_path / "plain", dtype=torch.bfloat16)
    assert same_bits(plain.state_dict(), again.state_dict())


def test_a_pipeline_draws_with_our_layers_and_a_lora_and_refuses_to_save_them(flux, tmp_path):
    diffusers, peft = map(pytest.importorskip, ("diffusers", "peft"))

    def draw(transformer):
        pipeline.transformer = transformer
        prompt = {"prompt_embeds": torch.ones(1, 4, 48), "pooled_prompt_embeds": torch.ones(1, 24)}
        options = {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompt, **options, generator=torch.manual_seed(0)).images

    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, flux.float())
    quantized = fl.quantize_model(copy.deepcopy(flux), "int8-rotated")
    flux.add_adapter(peft.LoraConfig(target_modules=["x_embedder", "to_v"], init_lora_weights=False))
    flux.save_lora_adapter(tmp_path)
    expected = draw(flux)
    assert distance(draw(quantized), expected) > 0.05
    quantized.load_lora_adapter(str(tmp_path), prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert distance(draw(quantized), expected) < 0.01
    with pytest.raises(fl.Error, match="save_model"):
        pipeline.save_pretrained(tmp_path / "pipeline")
    assert not (tmp_path / "pipeline").exists()


def test_diffusers_refuses_to_save_codes_that_it_would_misread(flux, tmp_path):
    fl.quantize_model(flux.single_transformer_blocks)
    with pytest.raises(fl.Error, match=r"FluxTransformer2DModel is quantized.*save_model.*load_weights"):
        flux.save_pretrained(tmp_path / "out")
    assert not any(tmp_path.iterdir())
    fl.dequantize_model(flux).save_pretrained(tmp_path / "out")
    assert torch.equal(denoise(type(flux).from_pretrained(tmp_path / "out", dtype=torch.bfloat16)), denoise(flux))


def test_the_hubs_mixin_refuses_too(tmp_path):
    class Model(nn.Module, PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

    model = Model()
    model.save_pretrained(tmp_path)
    with pytest.raises(fl.Error, match="save_model"):
        fl.quantize_model(model).save_pretrained(tmp_path)
    assert Model.from_pretrained(tmp_path).layer.weight.abs().max() < 1


def test_a_sentence_transformer_round_trips_or_names_the_way(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.base.modules import Dense

    def build():
        return library.SentenceTransformer(MINILM, device="cpu").append(Dense(384, 32))

    def embed(model):
        return model.encode(SENTENCES[:2], convert_to_tensor=True)

    model = build()
    expected = embed(model)
    fl.quantize_model(model, ignore="3.linear").save(str(tmp_path / "own"), create_model_card=False)
    assert distance(embed(model), expected) < 0.1
    options = {"quantization_config": fl.Fp8LinearConfig()}
    again = library.SentenceTransformer(str(tmp_path / "own"), device="cpu", model_kwargs=options)
    assert same_bits(again.state_dict(), model.state_dict())
    assert torch.equal(embed(again), embed(model))

    with pytest.raises(fl.Error, match=r"ignore='3\.linear', or save it with fp8linear\.save_model"):
        fl.quantize_model(model).save_pretrained(str(tmp_path / "refused"))
    assert not (tmp_path / "refused").exists()
    fl.save_model(model, tmp_path / "ours")
    assert torch.equal(embed(fl.load_weights(again, tmp_path / "ours")), embed(model))


def test_a_library_that_has_changed_still_imports(tmp_path, monkeypatch):
    (tmp_path / "a_later_library.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("a_later_library", lambda module: seen.append(module.value))
    when_imported("a_later_library", lambda module: module.removed)
    with pytest.warns(UserWarning, match="cannot attach to a_later_library"):
        import a_later_library
    when_imported("a_later_library", lambda module: seen.append(-module.value))  # already imported, so at once
    del sys.modules["a_later_library"]
    assert seen == [a_later_library.value, -a_later_library.value]
