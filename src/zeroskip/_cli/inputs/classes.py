"""Which of a model's classes each label in the data stands for."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from torch import nn

from zeroskip._errors import ZeroskipError
from zeroskip._extras import require

_PLACEHOLDER = re.compile(r"LABEL_\d+")
_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"-?\d{1,9}")
# With fewer samples of a label, the class that the model gives most of them may be luck.
_LEAST_VOTES = 5
_STANDARD_ERRORS = 4


class Match(NamedTuple):
    classes: list[int]
    """One for each label."""
    rule: str
    is_assumed: bool = True
    """Whether it rests on a convention, and not on the model's own names."""


def class_names(model: nn.Module, count: int) -> list[list[str]]:
    """Each class's names, the usual one first. Empty lists if the model does not say."""
    own = getattr(getattr(model, "config", None), "id2label", None)
    own = own or getattr(model, "pretrained_cfg", {}).get("label_names") or ()
    own = {str(at): str(name) for at, name in (own.items() if isinstance(own, dict) else enumerate(own))}
    is_whole = own.keys() == set(map(str, range(count)))
    names = [[own[str(at)]] if is_whole else [] for at in range(count)]
    is_named = any(each and not _PLACEHOLDER.fullmatch(each[0]) for each in names)
    # Some of ImageNet's models have a class for the background in front.
    first = int(count == 1001 and is_named)
    if not is_named or "tench" in names[first][0] or names[first][0] == "n01440764":
        for at, more in enumerate(_imagenet_names(count - first), first):
            names[at] = [*names[at], *more] if is_named else [*more, *names[at]]
    return names


def _imagenet_names(count: int) -> list[list[str]]:
    lists = []
    if count >= 1000 and find_spec("timm"):
        timm = require("timm.data")
        if subset := timm.infer_imagenet_subset({"num_classes": count}):
            known = timm.ImageNetInfo(subset)
            lists += [known.label_descriptions(), known.label_names()]
    if count == 1000 and find_spec("torchvision"):
        lists.append(require("torchvision.models").ResNet18_Weights.DEFAULT.meta["categories"])
    return [list(names) for names in zip(*lists, strict=True)]


def match_labels(labels: Sequence[str], names: Sequence[Sequence[str]]) -> Match:
    """By the model's names, else by number, else by sorted order. The error says why none fits."""
    count, named = len(names), _by_name(labels, names)
    for label, found in zip(labels, named, strict=True):
        if len(found) > 1:
            raise ZeroskipError(
                f"the label {label!r} names the model's classes {' and '.join(map(str, sorted(found)))}. "
                "Give the labels as class numbers"
            )
    if all(named):
        return Match([min(found) for found in named], "by the model's own names", is_assumed=False)
    unknown = [label for label, found in zip(labels, named, strict=True) if not found]
    if all(map(_NUMBER.fullmatch, labels)):
        numbers = [int(label) for label in labels]
        if min(numbers) >= 0 and max(numbers) < count:
            return Match(numbers, "by class number")
        if set(numbers) == set(range(1, count + 1)):
            return Match([number - 1 for number in numbers], "by class number, counted from 1")
        # Such as -1 and 1. Beside 0, a -1 may as well mark a row that has no label.
        if len(ranks := sorted(set(numbers))) == count and not {-1, 0} <= set(ranks):
            return Match([ranks.index(number) for number in numbers], "in the order of their numbers")
        outside = next(number for number in numbers if not 0 <= number < count)
        raise ZeroskipError(f"the label {outside} is not among the model's classes, 0 to {count - 1}")
    ordered = _sorted_order(labels, count)
    mixed = sum(bool(_NUMBER.fullmatch(label)) for label in labels) == len(labels) - 1
    if ordered and not mixed and all(found <= {at} for found, at in zip(named, ordered, strict=True)):
        return Match(ordered, "in sorted order, as ImageFolder does")
    odd = next((label for label in unknown if not _NUMBER.fullmatch(label)), unknown[0])
    known = ", ".join(repr(each[0]) for each in names[:4] if each) + ", ..." * (count > 4)
    raise ZeroskipError(
        f"the label {odd[:60]!r} is none of the model's {count:,} classes{f' ({known})' * bool(names[0])}, "
        f"and the {len(labels):,} labels do not fit them in sorted order. Use the model's names or its class "
        "numbers"
    )


def check_match(labels: Sequence[str], match: Match, count: int, seen: Sequence[tuple[int, int]]) -> None:
    """Refuses a convention that the model contradicts. `seen` pairs a label's index with its answer."""
    voted: dict[int, int] = {}
    for (label, predicted), votes in Counter(seen).most_common():
        if votes >= _LEAST_VOTES and label not in voted and predicted not in voted.values():
            voted[label] = predicted
    rivals = [
        *([at + shift for at in match.classes] for shift in (-1, 1)),
        _sorted_order(labels, count) or match.classes,
        [voted.get(label, -1) for label in range(len(labels))],
    ]
    own = {at for at, (label, predicted) in enumerate(seen) if match.classes[label] == predicted}
    for rival in rivals:
        hits = {at for at, (label, predicted) in enumerate(seen) if rival[label] == predicted}
        is_clear = len(hits) - len(own) > _STANDARD_ERRORS * len(hits ^ own) ** 0.5
        # A model that gives every sample one class says nothing of the labels.
        if is_clear and len({seen[at] for at in hits}) > 1:
            label, predicted = seen[min(hits - own)]
            raise ZeroskipError(
                f"with the labels matched {match.rule}, the model is right on {len(own)} of {len(seen)} "
                f"samples, and in another order on {len(hits)}: it takes {labels[label]!r} for class "
                f"{predicted}, not {match.classes[label]}. Use the model's names or its class numbers"
            )


def _sorted_order(labels: Sequence[str], count: int) -> list[int] | None:
    """None unless there are as many labels as classes. Where there are more, case may be all that differs."""
    for key in (str, _key):
        order = dict.fromkeys(key(label) for label in sorted(labels))
        if len(order) == count:
            places = {name: at for at, name in enumerate(order if key is str else sorted(order))}
            return [places[key(label)] for label in labels]
    return None


def _by_name(labels: Sequence[str], names: Sequence[Sequence[str]]) -> list[set[int]]:
    """The classes that each label may name. A whole name goes before one of a list, as in "tench, Tinca"."""
    exact, whole, listed = (defaultdict[str, set[int]](set) for _ in range(3))
    for at, each in enumerate(names):
        for name in each:
            exact[name].add(at)
            whole[_key(name)].add(at)
            for part in name.split(","):
                listed[_key(part)].add(at)
    bare = ((found[0] if (found := _WORDNET_ID.match(label)) else label) for label in labels)
    return [exact[label] or whole[_key(label)] or listed[_key(label)] for label in bare]


def _key(name: str) -> str:
    return name if _NUMBER.fullmatch(name) else re.sub(r"[\s_-]+", " ", name).strip().casefold()
