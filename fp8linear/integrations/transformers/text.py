"""Generating text with a loaded model."""

from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.folder import files
from ...errors import Error
from .loading import read_config


def quiet() -> None:
    """Silence transformers' own progress bars and advice, for a command line that gives its own."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_tokenizer(folder: Path) -> Any:
    cure = "copy the original model's tokenizer files there"
    # Without its files transformers can build a tokenizer that knows no words, and say nothing.
    if not any(folder.glob("*token*")) and not any(folder.glob("vocab*")) and not any(folder.glob("*.model")):
        raise Error(f"{folder}: no tokenizer here; {cure}")
    config = read_config(folder)
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise Error(f"{folder}: the tokenizer does not load ({files.first_line(error)}); {cure}") from None


def context_length(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_tokens(model: Any, tokens: torch.Tensor) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if int(tokens.max()) >= known:
        raise Error(f"the tokenizer gives token {int(tokens.max())} and the model has {known}; use the model's own")


def generate_text(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int) -> str:
    """The model's greedy reply: to a chat message if the tokenizer has a chat template, else a continuation."""
    if not model.can_generate():
        raise Error(f"a {type(model).__name__} does not generate text; pass a language model")
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        tokens = tokenizer(prompt)["input_ids"]
    if not tokens or not prompt.strip():
        raise Error("the prompt is empty; give some text")
    start = 0 if model.config.is_encoder_decoder else len(tokens)
    if limit := context_length(model):
        if len(tokens) >= limit:
            raise Error(f"the prompt has {len(tokens)} tokens and the model takes {limit} in all; shorten it")
        max_new_tokens = min(max_new_tokens, limit - start)
    ids = torch.tensor([tokens], device=model.device)
    check_tokens(model, ids)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer.decode(output[0, start:], skip_special_tokens=True)
