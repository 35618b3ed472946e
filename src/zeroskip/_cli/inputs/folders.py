"""Which images under a folder are meant, and the class folder of each."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

_HELD_OUT = ("val(id|idation)?|dev|eval(uation)?", "test(ing)?", "calib(ration)?")
_TRAINING = "train(ing)?"
_AFFIX = r"(seg|data|images?|imgs?|set|split|[\d\W_])*"


class Layout(NamedTuple):
    files: list[str]
    classes: list[str] | None
    """One for each file."""
    notes: list[str]


def find_layout(root: Path, files: list[str], for_training: bool) -> Layout:
    groups, depth = defaultdict[str, list[str]](list), len(root.parts)
    for file in files:
        parts = Path(file).parts
        groups[parts[depth] if len(parts) > depth + 1 else ""].append(file)
    loose = groups.pop("", [])
    if 2 * len(loose) >= len(files):
        return Layout(files, None, [])
    notes = [f"Left out {len(loose)} images that lie beside the folders in {root}."] * bool(loose)
    order = (_TRAINING, *_HELD_OUT) if for_training else (*_HELD_OUT, _TRAINING)
    splits = [x for kind in order for x in groups if re.fullmatch(f"(?i){_AFFIX}({kind}){_AFFIX}", x)]
    # One such name among others is a class, as "train" is in CIFAR-100.
    if len(groups) == 1 or len(splits) > 1:
        name = (splits or list(groups))[0]
        if len(groups) > 1:
            notes.append(f"{root} holds the splits {', '.join(groups)}. Reading {name}.")
        inner = find_layout(root / name, groups[name], for_training)
        return inner._replace(notes=notes + inner.notes)
    labelled = [(file, name) for name, group in groups.items() for file in group]
    return Layout([file for file, _ in labelled], [name for _, name in labelled], notes)
