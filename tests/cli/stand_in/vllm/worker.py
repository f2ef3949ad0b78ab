"""The stand-in's model. Its log-probabilities are real: it decodes with a cache, and the flag quantizes its layers."""

from types import SimpleNamespace

import torch
import transformers

import fp8linear as fl
from fp8linear.kernels.layout import parse_layout


class UnquantizedLinearMethod:
    def apply(self, layer, x, bias=None):
        return layer.inner(x)


class LinearBase(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.quant_method = inner, UnquantizedLinearMethod()
        if isinstance(inner, fl.QuantLinear):
            packed = SimpleNamespace(layout=parse_layout(inner._key))
            self.fp8linear_weight = SimpleNamespace(key=inner._key, packed=lambda: packed)

    def forward(self, x):
        return self.quant_method.apply(self, x)


class Worker:
    def __init__(self, options):
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(options.model)
        self.model = model = transformers.LlamaForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        self.context = options.max_model_len or model.config.max_position_embeddings
        names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
        if options.quantization == "fp8linear":
            if options.fault in names:
                model.get_submodule(options.fault).weight.neg_()
            fl.quantize_model(model, **options.hf_overrides.get("fp8linear", {}))
            print("(EngineCore pid=1) WARNING 01-01 00:00:00 [report.py:1] fp8linear: this is a stand-in")
        for name in names:
            model.set_submodule(name, LinearBase(model.get_submodule(name)))
        weights = sum(tensor.nbytes for tensor in model.state_dict().values())
        self.model_runner = SimpleNamespace(get_model=lambda: model, model_memory_usage=weights)

    def tokenize(self, prompt=None, messages=None):
        text = prompt or " ".join(message["content"] for message in messages)
        return {"tokens": self.tokenizer(text)["input_ids"], "max_model_len": self.context}

    def complete(self, prompt, max_tokens, logprobs=None, prompt_logprobs=None, **others):
        if max(map(len, prompt)) + max_tokens > self.context:
            raise ValueError("the request is longer than the model's context")
        if logprobs:
            return {"choices": self.decode(prompt, max_tokens, logprobs)}
        return {"choices": [self.score(tokens, prompt_logprobs) if prompt_logprobs else {} for tokens in prompt]}

    def score(self, tokens, count):
        rows = self.model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        steps = (_listed(row, token, count) for row, token in zip(rows, tokens[1:], strict=True))
        return {"prompt_logprobs": [None, *({key: {"logprob": each[key]} for key in each} for each in steps)]}

    def decode(self, prompts, new_tokens, count):
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        output = self.model.generate(
            ids.clamp_min(0),
            attention_mask=ids >= 0,
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens,
            do_sample=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        choices, logits = [], torch.stack(output.logits, 1)
        for tokens, rows in zip(output.sequences[:, longest:].tolist(), logits.log_softmax(-1), strict=True):
            steps = (_listed(row, token, count) for row, token in zip(rows, tokens, strict=True))
            top = [{f"token_id:{key}": value for key, value in step.items()} for step in steps]
            choices.append({"token_ids": tokens, "logprobs": {"top_logprobs": top}})
        return choices


def _listed(row, token, count):
    values, tokens = row.topk(count)
    return {token: row[token].item()} | dict(zip(tokens.tolist(), values.tolist(), strict=True))
