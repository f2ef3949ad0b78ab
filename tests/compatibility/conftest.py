import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from .common import llama


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """The folder of a 16-bit Llama, with a tokenizer whose words are w0 to w31."""
    folder = tmp_path_factory.mktemp("source")
    llama().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(32)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder
