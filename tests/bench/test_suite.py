import json
import pickle
from dataclasses import replace

import pytest
import torch

import zeroskip as zs
from zeroskip._bench import LayerCase, Linear, suite
from zeroskip._bench.rows import ROWS, Row

CPU = torch.device("cpu")
CASE = LayerCase(Linear(32, 32, 8), "vector:16", 0.5, "dense", dtype=torch.float32)
GOOD, SLOW = Row("good", CASE, 0.0, 1e9), Row("slow", CASE, 1e9, 1e9)
FAILING = Row("failing", replace(CASE, kernel="vector"))


def test_rows_have_names_of_their_own_and_can_go_to_another_process():
    assert len({row.name for row in ROWS}) == len(ROWS)
    assert all(row.floor <= row.target for row in ROWS if row.floor)
    assert [str(row.case) for row in pickle.loads(pickle.dumps(ROWS))] == [str(row.case) for row in ROWS]


def test_a_failing_row_stops_nothing_and_only_it_is_run_again(tmp_path):
    path, rows = tmp_path / "results.json", [FAILING, GOOD, SLOW]
    first = suite.run_suite(rows, CPU, path)
    assert [row.status for row in first.rows] == ["failed", "meets floor", "below floor"]
    assert "failing: kernel 'vector' cannot run" in str(first)
    assert json.loads(path.read_text()) == first.to_dict()

    ran = []
    second = suite.run_suite([replace(FAILING, case=CASE), GOOD], CPU, path, resume=True, finished=ran.append)
    assert [row.name for row in ran] == ["failing"]
    assert second.rows[1] == first.rows[1]
    assert [row["error"] for row in json.loads(path.read_text())["rows"]] == [None] * 3


def test_results_of_another_device_are_not_mixed_in(tmp_path):
    path = tmp_path / "results.json"
    for content, cause in (
        ('{"environment": {"device": "Other"}, "rows": []}', "on Other"),
        ("[]", "does not hold"),
    ):
        path.write_text(content)
        with pytest.raises(zs.ZeroskipError, match=cause):
            suite.run_suite([GOOD], CPU, path, resume=True)
        assert path.read_text() == content


def test_after_a_fault_in_the_device_rows_run_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "_still_works", lambda device: False)
    monkeypatch.setattr(suite, "measure_layer", None)
    assert suite.run_suite([GOOD], CPU, tmp_path / "results.json").rows[0].status == "meets floor"
