"""Quantize a Hugging Face model in place and ask it a question. Uses a GPU if there is one."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8linear as fl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
fl.quantize_model(model, "fp8-block")
print(model.model.layers[0].mlp.down_proj)

tokenizer = AutoTokenizer.from_pretrained(MODEL)
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
tokens = model.generate(**prompt.to(device), max_new_tokens=8, do_sample=False)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
