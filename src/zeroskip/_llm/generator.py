"""Serves one model's calls of `generate()` by the decode loop, one at a time."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from zeroskip._llm.decoder import Decoder
from zeroskip._llm.errors import Unsupported, is_lack_of_memory
from zeroskip._llm.fingerprint import fingerprint
from zeroskip._llm.job import Job, resolve
from zeroskip._llm.loop import decode
from zeroskip._runtime.recording import NotRecordable
from zeroskip._runtime.subclass import is_any_autocast_enabled, is_watched

_NOTE = "generate() runs transformers' own loop, since "

_log = logging.getLogger(__name__)


class Generator:
    def __init__(self, notes: list[str]) -> None:
        self._notes, self._lock, self._is_busy = notes, threading.RLock(), False
        self._fingerprint: Any = None
        self._decoder: Decoder | None = None
        self._refusal: str | None = None

    def __call__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        """Raises `Unsupported` before it has streamed or drawn anything."""
        if is_watched():
            raise Unsupported("a tracer or a hook watches every call")
        job = resolve(model, args, kwargs)
        longest, is_rotary = _positions_of(model.config.get_text_config())
        job.check_prompts(model.get_input_embeddings().weight.shape[0], longest)
        job.check_supported()
        if is_any_autocast_enabled():
            raise Unsupported("autocast is on")
        with self._turn(), torch.no_grad():
            decoder = self._prepared(model, job, longest)
            with _running(decoder):
                return decode(model, decoder, job, kwargs.get("streamer"), None if is_rotary else longest)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._is_busy:
                raise Unsupported("it is called from inside another call's streamer")
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False

    def _prepared(self, model: Any, job: Job, longest: int | None) -> Decoder:
        self._notes[:] = [note for note in self._notes if not note.startswith(_NOTE)]
        try:
            marks, device = fingerprint(model)
            if marks != self._fingerprint:
                self._fingerprint, self._decoder, self._refusal = marks, None, None
            if self._refusal is not None:
                raise Unsupported(self._refusal)
            with _on(device):
                decoder = self._decoder_for(model, device, longest, len(job.rows))
        except Unsupported as error:
            self._notes.append(f"{_NOTE}{error}.")
            raise
        if job.ids.device != device:
            raise Unsupported("the prompt is on another device")
        return decoder

    def _decoder_for(self, model: Any, device: torch.device, longest: int | None, rows: int) -> Decoder:
        try:
            self._decoder = self._decoder or Decoder(model, device, longest)
            self._decoder.prepare(model, rows)
            return self._decoder
        except (Unsupported, NotRecordable) as error:
            self._decoder, self._refusal = None, (cause := str(error))
        except Exception as error:  # A model may do anything with a mask, or with a pass of one row.
            _log.info("The model could not be recorded", exc_info=True)
            cause = f"recording it raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            if self._decoder is None and not is_lack_of_memory(error):  # Else the next call may succeed.
                self._refusal = cause
        raise Unsupported(cause)


def _positions_of(config: Any) -> tuple[int | None, bool]:
    """The longest prompt, and whether a reply may go on beyond it, as transformers lets it."""
    longest = getattr(config, "max_position_embeddings", None)
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    is_rotary = bool(rotary) or hasattr(config, "rope_theta")
    if not isinstance(longest, int) or longest < 1:
        return None, is_rotary
    # Scaling stretches the positions, and some configs give the length before it.
    before = rotary.get("original_max_position_embeddings") or longest
    return max(longest, int(before * (rotary.get("factor") or 1))), is_rotary


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def _running(decoder: Decoder) -> Iterator[None]:
    with _on(decoder.device):
        try:
            yield
        finally:
            decoder.cache.release()
            if decoder.device.type == "cuda":  # The next caller may be on another stream.
                torch.cuda.current_stream().synchronize()
