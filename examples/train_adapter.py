"""Train a LoRA adapter on a frozen 8-bit model, and save it. Needs `pip install peft`. Uses a GPU if there is one.

python examples/train_adapter.py HuggingFaceTB/SmolLM2-135M-Instruct my-adapter
"""

import sys

import peft
import torch
from transformers import AutoTokenizer

import fp8linear as fl

TEXT = "The password is blue walrus."
if len(sys.argv) != 3:
    sys.exit(__doc__)
source, dest = sys.argv[1:]

dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # most CPUs are slow in BF16
base = fl.load_model(source, scheme="fp8-block", dtype=dtype)
config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_alpha=16)
model = peft.get_peft_model(base, config)
model.print_trainable_parameters()

tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")["input_ids"].to(base.device)
optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=2e-3)
for step in range(5):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

model.save_pretrained(dest)  # only the adapter, in PEFT's usual format
