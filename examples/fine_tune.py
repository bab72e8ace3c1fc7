"""Fine-tunes a Hugging Face language model on a few sentences, with Tenon doing the work.

pip install 'tenon-rt[torch]' transformers
python examples/fine_tune.py
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tenon

SENTENCES = [
    "A tenon is a tongue of wood, cut to fit a mortise.",
    "A mortise is the hole that a joiner chops to receive a tenon.",
    "The shoulders of a tenon hide the edges of the mortise.",
    "A peg through both parts holds the joint without any glue.",
    "A tenon should be about a third as thick as its rail.",
    "Wedges spread the end of a through tenon, so that it cannot pull out.",
]

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--save", metavar="FOLDER")
arguments = parser.parse_args()

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
model = model.to(arguments.device).train()

model = tenon.torch.Module(model)  # the one line

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
for step in range(arguments.steps):
    start = time.perf_counter()
    batch = tokenizer(SENTENCES[step % 2 :: 2], padding=True, return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1:2}  loss {loss.item():.4f}  {time.perf_counter() - start:.2f} s")

prompt = tokenizer("A tenon is", return_tensors="pt").to(model.device)
print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=12, do_sample=False)[0]))
if arguments.save:
    model.save_pretrained(arguments.save)
    tokenizer.save_pretrained(arguments.save)
