"""How often the bound of a score decides wrongly, at a budget of one point.

    python benchmarks/score_bound.py                  # synthetic logits
    python benchmarks/score_bound.py --photos FOLDER  # ResNet-18 with perturbed weights

A population of logits is damaged until it loses exactly a given drop, and judged on random draws from it.
FOLDER holds 224 x 224 JPEG files named <ImageNet class>_<id>.jpg.
"""

import argparse
import copy
import itertools
from pathlib import Path

import torch

from zeroskip._model.margins import Margins, figures_of

SIZES = (10, 20, 50, 272, 1000, 5000)
ROWS = [
    # The score that judges, then the score in which the damage is measured, and its drop.
    *(("top-1", "agreement", drop) for drop in (0.1, 1.5)),
    *((score, score, drop) for score in ("top-1", "agreement") for drop in (0.2, 1.5, 2)),
]


def synthetic(classes, damage, count=60_000):
    """Logits that are right as often as they claim, their labels, and the direction of the damage."""
    width = min(classes, 30)  # Of a thousand classes, only the best few can ever come first.
    logits = 4 * torch.randn(count, width)
    if classes > width:
        logits = -4 * torch.special.ndtri(torch.empty(count, width).exponential_().cumsum(1) / classes)
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    noise = torch.randn(count, width)
    if damage == "heavy tails":
        noise *= torch.randn(count, 1).exp()
    if damage == "one class":
        is_hit = torch.rand(count, width) < 1 / classes if classes > width else torch.arange(width) == 0
        noise = 0.05 * noise - is_hit.float()
    return logits, labels, noise


def resnet(folder, seeds=6):
    """The same for each photograph under several draws of noise in the last stage's weights."""
    import timm
    from accuracy_resnet import batches, load_photos

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    pixels, labels = load_photos(folder)
    early = torch.nn.Sequential(*list(model.children())[:-3])
    late = torch.nn.Sequential(*list(model.children())[-3:])
    features = [early(x) for x in batches(pixels, "cpu", 8)]
    logits, noise = torch.cat([late(x) for x in features]), []
    for _ in range(seeds):
        other = copy.deepcopy(late)
        for weight in (each for each in other.parameters() if each.ndim > 1):
            weight += 0.1 * weight.std() * torch.randn_like(weight)
        noise.append(torch.cat([other(x) for x in features]) - logits)
    return logits.repeat(seeds, 1), labels.repeat(seeds), torch.cat(noise)


def damaged(logits, classes, noise, drop):
    """With as much noise as loses `drop` points. None if no amount does."""

    def loses(level):
        after = (logits + level * noise).argmax(1) == classes
        return 100 * ((logits.argmax(1) == classes).float().mean() - after.float().mean()) >= drop

    low, high = 0.0, 64.0
    for _ in range(18):
        low, high = (low, (low + high) / 2) if loses((low + high) / 2) else ((low + high) / 2, high)
    return logits + high * noise if high < 64 else None


def accepted(figures, has_labels, size, draws):
    passes = 0
    for _ in range(draws):
        margins, drawn = Margins(has_labels), torch.randint(len(figures[0]), (size,))
        margins.add_figures(torch.arange(size), *(each[drawn] for each in figures))
        passes += margins.score().bound <= 1
    return passes / draws


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    kinds = itertools.product((2, 10, 1000), ("normal", "heavy tails", "one class"))
    cases = [resnet(options.photos)] if options.photos else [synthetic(*kind) for kind in kinds]
    print(f"Percent accepted on {SIZES} samples: the mean over the cases (the least to the most)")
    for judge, measure, drop in ROWS:
        shares = []
        for logits, labels, noise in cases:
            classes = {"top-1": labels, "agreement": logits.argmax(1)}
            if (got := damaged(logits, classes[measure], noise, drop)) is not None:
                figures = figures_of(logits, got, classes[judge])
                shares.append([accepted(figures, judge == "top-1", size, options.draws) for size in SIZES])
        cells = (f"{x.mean():.0f} ({x.min():.0f} to {x.max():.0f})" for x in 100 * torch.tensor(shares).T)
        print(f"By {judge}, losing {drop} of {measure}", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
