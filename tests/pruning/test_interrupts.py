"""Ctrl-C may land between any two calls, also inside the code that starts and stops threads."""

import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import zeroskip as zs

STARTS_AND_STOPS = {"__enter__", "__exit__", "enter_context", "start", "stop", "join", "wait", "_close"}
FILES = {"stepping.py", "threads.py", "threading.py", "contextlib.py"}


def prune(profile=None):
    model = nn.Sequential(nn.Linear(4, 4))
    sys.setprofile(profile)
    try:
        zs.prune(model, "2:4", calibration=[torch.ones(2, 4)] * 3, method="activation")
    finally:
        sys.setprofile(None)


def place(frame, event):
    """Python looks for signals when a function begins and when a built-in one returns."""
    code = frame.f_code
    if event in ("call", "c_return") and code.co_name in STARTS_AND_STOPS:
        is_ours = Path(code.co_filename).name in FILES and "Generator" not in code.co_qualname
        return (code, frame.f_lasti, frame.f_back.f_code) if is_ours else None
    return None


def test_no_thread_outlives_an_interrupt_wherever_it_lands():
    prune()
    places, before, errors = set(), set(threading.enumerate()), []
    prune(lambda frame, event, _: places.add(place(frame, event)))
    assert len(places) > 10
    for chosen in places - {None}:

        def interrupt(frame, event, _, chosen=chosen):
            if place(frame, event) == chosen:
                raise KeyboardInterrupt

        try:
            prune(interrupt)
        except KeyboardInterrupt as error:
            errors.append(error)  # As a notebook keeps it, so that no finalizer cleans up.
        assert set(threading.enumerate()) <= before, chosen
    assert len(errors) > 10


def test_a_lack_of_threads_is_named(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(zs.ZeroskipError, match="fewer, larger batches"):
        prune()
