"""Runs a model on prompts, and then a token at a time, as a few passes of fixed sizes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zeroskip._kernels.cpu.replay import replaying
from zeroskip._kernels.layout import next_power_of_two, round_up
from zeroskip._llm.attention import Twin
from zeroskip._llm.errors import Unsupported
from zeroskip._llm.passes import Pass
from zeroskip._llm.reference import Reference
from zeroskip._ops.cached_attention import MOST_SEGMENTS, KeyValueCache, Segment, refusal
from zeroskip._progress import track

# The sizes of the prompt passes, and as how many tokens each pass counts more, since it reads all weights.
_PROMPT_PASSES = {"cuda": ((32, 128, 256, 512, 1024, 2048), 128), "cpu": ((8, 32, 128, 512), 8)}
_STEP_MULTIPLE = 8
# Each keeps its logits.
_MOST_STEP_SIZES = 20


class Decoder:
    """For one model, while it stays as it is, and for one caller at a time. It holds no weight."""

    def __init__(self, model: Any, device: torch.device, longest: int | None) -> None:
        self.device, twin = device, Twin(model)
        with _making_passes():
            layers, dtype = twin.survey(device)
            if cause := refusal(layers, dtype, device):
                raise Unsupported(cause)
            self.cache, self._reference = (
                KeyValueCache(layers, dtype, device),
                Reference(model, dtype, device),
            )
            # Passes never run at once, so they share their activations' memory.
            self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
            (smallest, *sizes), self._overhead = _PROMPT_PASSES[device.type]
            sizes = [size for size in sizes if longest is None or size < 2 * longest]
            self._prompts = {
                size: self._new_pass(twin, size, is_step=False, checks_ops=size == smallest)
                for size in track([*reversed(sizes), smallest], "Preparing generate()")
            }
        self._steps: dict[int, Pass] = {}

    def prepare(self, model: Any, sequences: int) -> None:
        """For `start` with that many."""
        size = _step_size(sequences)
        if size in self._steps:
            self._steps[size] = self._steps.pop(size)
            return
        if len(self._steps) == _MOST_STEP_SIZES:
            del self._steps[next(iter(self._steps))]
        try:
            with _making_passes():
                self._steps[size] = self._new_pass(Twin(model), size, is_step=True, checks_ops=True)
                self._reference.check(self.start(model, [self._reference.text] * sequences, 1)[1]())
        except BaseException:
            self._steps.pop(size, None)
            raise
        finally:
            self.cache.release()

    def start(
        self, model: Any, texts: Sequence[Sequence[int]], steps: int
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        """Reads all but each text's last token. Gives the next step's tokens, to be changed, and the step."""
        count = len(texts)
        self.cache.reserve([len(text) - 1 + steps for text in texts])
        for size, segments in schedule([len(text) - 1 for text in texts], [*self._prompts], self._overhead):
            ids = [token for row, start, n in segments for token in texts[row][start : start + n]]
            positions = [place for _, start, n in segments for place in range(start, start + n)]
            self.cache.schedule(segments)
            _fill(self._prompts[size].inputs, ids, positions)
            self._prompts[size].bound(model)()
        step = self._steps[_step_size(count)]
        _fill(step.inputs, [text[-1] for text in texts], [len(text) - 1 for text in texts])
        run = replaying(step.bound(model)) if self.cache.has_c_step else step.bound(model)
        return step.inputs[0, :count], lambda: run()[0, :count]

    def _new_pass(self, twin: Twin, size: int, **kind: bool) -> Pass:
        inputs = torch.zeros(2, size, dtype=torch.long, device=self.device)
        return Pass(twin, self.cache, inputs, self._pool, **kind)


@contextmanager
def _making_passes() -> Iterator[None]:
    """What is made here must serve callers in any mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _step_size(sequences: int) -> int:
    return min(next_power_of_two(sequences), round_up(sequences, _STEP_MULTIPLE))


def _fill(inputs: Tensor, ids: list[int], positions: list[int]) -> None:
    idle = [0] * (inputs.shape[1] - len(ids))
    rows = torch.tensor([ids + idle, positions + idle], device="cpu")
    inputs.copy_(rows.pin_memory() if inputs.is_cuda else rows, non_blocking=True)


def schedule(
    lengths: Sequence[int], sizes: Sequence[int], overhead: int
) -> Iterator[tuple[int, list[Segment]]]:
    """The passes that read prompts of these lengths, one after another and without padding between them."""
    waiting = [Segment(row, 0, length) for row, length in enumerate(lengths) if length]
    while waiting:
        room = size = _cheapest(sum(each.count for each in waiting[:MOST_SEGMENTS]), sizes, overhead)[1]
        segments: list[Segment] = []
        while waiting and room and len(segments) < MOST_SEGMENTS:
            row, start, count = waiting[0]
            segments.append(Segment(row, start, taken := min(count, room)))
            waiting[:1] = [Segment(row, start + taken, count - taken)] if taken < count else []
            room -= taken
        yield size, segments


def _cheapest(tokens: int, sizes: Sequence[int], overhead: int) -> tuple[int, int]:
    """The cost of up to two of the largest passes' tokens, and the size to start with."""
    tokens = min(tokens, 2 * max(sizes))
    options = [(size + overhead, size) for size in sizes if size >= tokens]
    if below := max((size for size in sizes if size < tokens), default=0):
        options.append((below + overhead + _cheapest(tokens - below, sizes, overhead)[0], below))
    return min(options)
