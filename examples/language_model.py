"""Prunes a language model to 2:4 in one shot, with calibration text and no training.

    pip install ".[transformers]"
    python examples/language_model.py [--text FILE]

Calibrate on text like that which the model will see. The default is the manual that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import zeroskip as zs

TOKENS = 128

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face id or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file")
parser.add_argument("--passages", type=int, default=64, help="to calibrate on; a quarter as many more judge")
parser.add_argument("--output", default="language_model.safetensors")
args = parser.parse_args()
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)


def read_passages(count):
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    ids = tokenizer(" ".join(text.split()), return_tensors="pt", verbose=False).input_ids[0]
    if len(ids) < count * TOKENS:
        parser.error(f"the text has {len(ids)} tokens, and needs {count * TOKENS}. Lower --passages.")
    passages = ids.unfold(0, TOKENS, TOKENS)
    return passages[torch.randperm(len(passages))[:count]].to(device)


def build_model():
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model))


@torch.no_grad()
def perplexity(model):
    return torch.stack([model(ids, labels=ids).loss for ids in held_out.split(1)]).mean().exp().item()


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
passages = read_passages(args.passages + max(1, args.passages // 4))
calibration, held_out = passages[: args.passages], passages[args.passages :]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
before = perplexity(model)

print(zs.prune(model, "2:4", calibration=[{"input_ids": ids} for ids in calibration.split(4)]))

fast = zs.accelerate(model, {"input_ids": held_out[:1]}, cuda_graph=True, inplace=True)
print(zs.explain(fast))
zs.save(fast, args.output)

loaded = zs.load(args.output, build_model, device=device)
prompt = held_out[:1, :12]
print(tokenizer.decode(loaded.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24)[0]))
print(f"Perplexity: {before:.1f} dense, {perplexity(loaded):.1f} from {args.output}.")
