"""Opens the data and hands it to `zs.optimize`."""

import time
from typing import Any

import zeroskip as zs
from zeroskip._bench.timing import cudnn_search
from zeroskip._cli.data import open_data, say_skipped
from zeroskip._cli.optimize_flags import SearchFlags
from zeroskip._cli.optimize_job import Job, Made
from zeroskip._cli.output import say, stage
from zeroskip._cli.ranks import Rank
from zeroskip._cli.sources import cast_model
from zeroskip._model.batches import move, tensors_in
from zeroskip._model.quantized import is_quantized
from zeroskip._optimize.data import MOST_BYTES, seconds_of

# What follows the search: saving, some passes of each model in the race, and compiling the dense one.
_SAVING_SECONDS, _RACING_PASSES, _COMPILING_SECONDS = 2, 12, 60
_LEAST_SHARE = 1 / 4
"""Of --minutes, that the search gets however long the rest takes."""


def run_search(job: Job, flags: SearchFlags, rank: Rank, start: float, with_compiler: bool) -> Made:
    """`start` is when the command began, by `time.monotonic`."""
    assert job.data is not None
    if is_quantized(job.source.model):
        raise zs.ZeroskipError(
            "these weights are quantized, so the loss cannot be counted from the dense model. Give that one, "
            "or leave --data out to run these as they are."
        )
    dense, batch = cast_model(job.source.model, job.workload.precision), job.workload.batch
    source, given = job.source._replace(model=dense), dict[str, Any]()
    with stage("Opening the data"):
        opened = [data := open_data(source, job.data, job.labelling.reading())]
        source.check(example := move(data.example(batch), job.workload.place, job.workload.precision))
        if flags.train is not None:
            opened.append(train := open_data(source, flags.train, job.labelling.reading(for_training=True)))
            if train.count < rank.count:
                raise zs.ZeroskipError(f"{flags.train} has fewer samples than there are ranks.")
            given["train"] = train.epochs(batch, rank.index, rank.count)
    # The search would decode every sample only to leave most of them out.
    if (
        most := max(batch, MOST_BYTES // sum(x.nbytes + 8 for x in tensors_in(data.example(1))))
    ) < data.count:
        say(f"Using {most:,} of the {data.noun} in {job.data}, drawn at random, to bound the memory.")
    if flags.minutes is not None:
        after = _SAVING_SECONDS + _RACING_PASSES * seconds_of(dense, example, None)
        spent = time.monotonic() - start + after + _COMPILING_SECONDS * with_compiler
        given["minutes"] = max(flags.minutes - spent / 60, _LEAST_SHARE * flags.minutes)
    given |= {name: x for name in ("max_drop", "epochs") if (x := getattr(flags, name)) is not None}
    with rank.joined(job.workload.place), stage("Searching"), cudnn_search(True):
        fast = zs.optimize(
            dense,
            data.batches(batch, stop=most),
            example=example,
            goal=job.goal,
            exclude=job.exclude,
            cuda_graph=job.cuda_graph,
            **given,
        )
    for each in opened:
        say_skipped(each)
    return Made(dense, fast, example)
