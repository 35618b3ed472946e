"""SmolLM2-135M's `generate()` on a CPU at 2:4 in int8, against PyTorch's in float32.

python benchmarks/generate_cpu.py [--model ID] [--head]
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from zeroskip._bench.cases import GenerationCase
from zeroskip._bench.environment import device_name
from zeroskip._bench.generation import measure_generation


def build(name, dtype):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--head", action="store_true", help="also time it with the head in int8")
    args = parser.parse_args()
    sizes = {"dtype": torch.float32, "sequences": 4, "long_prompt_tokens": 768}
    builder = partial(build, args.model)
    print(f"{device_name(torch.device('cpu'))}, {torch.get_num_threads()} threads, {sizes}")
    for include in ((), ("lm_head",))[: 1 + args.head]:
        case = GenerationCase(args.model, builder, "2:4", None, "int8", include, **sizes)
        print(measure_generation(case, "cpu"))
