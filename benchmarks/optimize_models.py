"""zs.optimize on trained models, against what a user would pick instead, on data that neither has seen.

    python benchmarks/optimize_models.py DATA resnet50 --device cuda
    python benchmarks/optimize_models.py DATA distilbert

DATA is laid out as for accuracy_resnet.py and accuracy_text.py. On a GPU the peer is torch.compile with
freezing in float16, at batch 32. On a CPU it is ONNX Runtime in int8, at one image or 8 x 128 tokens.
"""

import argparse
import logging
import resource
import time
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import timm
import torch
import transformers
from accuracy_resnet import batches, load_photos
from accuracy_text import CLASSIFIER
from cpu_int8 import dynamic_int8, exported_in_int8, static_int8
from cpu_layers import keep_freed_memory
from cpu_model import milliseconds
from safetensors.torch import load_file

import zeroskip as zs
from zeroskip._bench.environment import device_name
from zeroskip._bench.timing import cudnn_search
from zeroskip._bench.whole import call, channels_last, compiled, graphed
from zeroskip._model.batches import main_output, move
from zeroskip._runtime.timer import race

TOKENS = 128


def resnet(args, dtype):
    model = timm.create_model(f"{args.model}.a1_in1k", pretrained=args.weights is None)
    if args.weights is not None:
        model.load_state_dict(load_file(args.weights))

    def read(folder, size):
        pixels, labels = load_photos(args.data / "photos" / folder, args.samples if size == 32 else None)
        inputs = (x.to(dtype).contiguous() for x in batches(pixels, args.device, size))
        return list(zip(inputs, labels.split(size), strict=True))

    test = read("test", 1 if args.device == "cpu" else 30)
    data = read("calibration", 32)
    return model, data, test, data[0][0][: 1 if args.device == "cpu" else 32]


def distilbert(args, _):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    encode = partial(tokenizer, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt")

    def read(split, count):
        lines = (args.data / f"text/sst2-{split}.tsv").read_text().splitlines()
        rows = [line.split("\t") for line in lines if line[-1] in "01"][:count]
        for start in range(0, len(rows), 8):
            sentences, labels = zip(*rows[start : start + 8], strict=True)
            inputs = dict(encode(list(sentences), return_token_type_ids=False))
            yield move(inputs, args.device), torch.tensor(list(map(int, labels)))

    data = list(read("train", args.samples or 1024))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    return model, data, list(read("dev", None)), data[0][0]


class Stacked(torch.nn.Module):
    """Takes a text model's ids and mask as one tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x[0], x[1]).logits


def onnx_runtime(model, data):
    def as_one(x):
        return torch.stack([x["input_ids"], x["attention_mask"]]) if isinstance(x, dict) else x

    if isinstance(data[0][0], dict):
        model.set_attn_implementation("eager")  # It exports to fewer nodes.
        exported = exported_in_int8(Stacked(model).eval(), [as_one(data[0][0])], dynamic_int8)
    else:
        images = torch.cat([x for x, _ in data[:4]]).split(1)
        exported = exported_in_int8(model, images, static_int8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": as_one(x).numpy()})[0])


def accuracy(run, test):
    right = [main_output(run(x)).argmax(1).cpu() == labels for x, labels in test]
    return 100 * float(torch.cat(right).float().mean())


def on_cpu(model, fast, data, test, example):
    peer = onnx_runtime(model, data)
    times = milliseconds({"ours": partial(call, fast, example), "peer": partial(peer, example)})
    return "ONNX Runtime int8", accuracy(peer, test), times["ours"], times["peer"]


def on_gpu(model, fast, _, test, example):
    """Ours is the user's own call. The peer is replayed as a CUDA graph, and takes its faster layout."""
    with cudnn_search(True):
        model, converted = channels_last(model, example)
        replay = graphed(compiled(model, converted), converted, device := torch.device("cuda"))
        ours, theirs = race([partial(call, fast, example), replay], device, 1.0)
    return "torch.compile float16", accuracy(partial(call, model), test), ours / 1e3, theirs / 1e3


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("model", choices=("resnet18", "resnet50", "distilbert"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--max-drop", type=float, default=1.0)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--samples", type=int, help="of the data to optimize on")
    parser.add_argument("--no-labels", action="store_true", help="optimize judges by agreement")
    parser.add_argument("--weights", type=Path, help="a ResNet's, in place of a download")
    args = parser.parse_args()
    keep_freed_memory()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")

    dtype = torch.float32 if args.device == "cpu" else torch.float16
    model, data, test, example = (distilbert if args.model == "distilbert" else resnet)(args, dtype)
    model.eval().to(args.device, dtype)
    given = [x for x, _ in data] if args.no_labels else data
    start = time.perf_counter()
    fast = zs.optimize(model, given, max_drop=args.max_drop, example=example, minutes=args.minutes)
    seconds, gigabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(zs.explain(fast).search)
    print(f"{device_name(torch.device(args.device))}: it took {seconds:.0f} s and {gigabytes:.1f} GB.")
    dense, ours = (accuracy(partial(call, each), test) for each in (model, fast))
    print(
        f"Top-1 on {sum(len(y) for _, y in test)} other samples: dense {dense:.2f}, ours {ours:.2f}",
        flush=True,
    )
    race_peer = on_cpu if args.device == "cpu" else on_gpu
    peer, score, our_time, its_time = race_peer(model, fast, data, test, example)
    print(
        f"{peer}: top-1 {score:.2f}, {its_time:.3f} ms against our {our_time:.3f}: {its_time / our_time:.2f}x"
    )


if __name__ == "__main__":
    main()
