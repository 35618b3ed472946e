import json
import os
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from command_line import run, succeed

import zeroskip as zs
from zeroskip._bench import suite
from zeroskip._bench.cases import Conv, LayerCase, Linear, Row
from zeroskip._bench.environment import Environment
from zeroskip._bench.rows import ROWS
from zeroskip._bench.sweeps import mask_rows, paper_rows, sweep_rows, tetris_rows

CPU = torch.device("cpu")
CASE = LayerCase(Linear(32, 32, 8), "vector:16", 0.5, "dense", dtype=torch.float32)
GOOD, OTHER = Row("good", CASE), Row("other", CASE)
FAILING = Row("failing", replace(CASE, kernel="vector"))


def test_rows_have_names_of_their_own_and_can_go_to_another_process():
    assert len({row.name for row in ROWS}) == len(ROWS)
    assert [str(row.case) for row in pickle.loads(pickle.dumps(ROWS))] == [str(row.case) for row in ROWS]


def test_a_failing_row_stops_nothing_and_only_it_is_run_again(tmp_path):
    path, rows = tmp_path / "results.json", [FAILING, GOOD, OTHER]
    first = suite.run_suite(rows, CPU, path)
    assert [row.result is None for row in first.rows] == [True, False, False]
    assert "failing: kernel 'vector' cannot run" in str(first)
    assert json.loads(path.read_text()) == first.to_dict()

    ran = []
    second = suite.run_suite([replace(FAILING, case=CASE), GOOD], CPU, path, resume=True, finished=ran.append)
    assert [row.name for row in ran] == ["failing"]
    assert second.rows[1] == first.rows[1]
    assert [row["error"] for row in json.loads(path.read_text())["rows"]] == [None] * 3


def test_a_file_with_floors_and_targets_resumes(tmp_path):
    path = tmp_path / "results.json"
    first = suite.run_suite([GOOD], CPU, path).to_dict()
    path.write_text(json.dumps({**first, "rows": [{**first["rows"][0], "floor": 1.5, "target": None}]}))
    suite.run_suite([GOOD, OTHER], CPU, path, resume=True)
    assert json.loads(path.read_text())["rows"][:-1] == first["rows"]


def test_every_whole_model_has_an_unpruned_control():
    cases = {row.name: row.case for row in ROWS if row.name.startswith("model/")}
    controls = {case for name, case in cases.items() if name.endswith("-unpruned")}
    assert {replace(case, pattern=None, sparsity=None) for case in cases.values()} == controls
    assert cases["model/swin_t-unpruned"].network == cases["model/swin_t-2:4"].network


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
    assert suite.run_suite([GOOD], CPU, tmp_path / "results.json").rows[0].result["kernel"] == "dense"


def test_rows_of_another_architecture_share_a_process_that_stands_in_for_it(tmp_path, monkeypatch):
    started = []

    def pool(workers, context, initializer, arguments):
        started.append(arguments)
        return ThreadPoolExecutor(workers, initializer=initializer, initargs=arguments)

    monkeypatch.setenv("ZEROSKIP_ARCH", "")
    monkeypatch.setattr(suite, "ProcessPoolExecutor", pool)
    rows = [replace(row, architecture="sm_86") for row in (GOOD, FAILING, OTHER)]
    report = suite.run_suite([Row("own", CASE), *rows], CPU, tmp_path / "results.json")
    assert started == [("sm_86",)] * 2  # A failure may have been a fault.
    assert os.environ["ZEROSKIP_ARCH"] == "sm_86"
    assert [row.case.endswith(", as sm_86") for row in report.rows] == [False, True, True, True]


@pytest.mark.gpu
def test_a_row_as_sm_86_gets_no_kernel_of_hoppers(tmp_path):
    row = Row("as", LayerCase(Linear(512, 512, 512), "2:4", kernel="two_four"), architecture="sm_86")
    (outcome,) = suite.run_suite([row], torch.device("cuda", 0), tmp_path / "results.json").rows
    assert outcome.error is None
    assert "Warpgroup" not in outcome.result["config"]


def test_the_sweep_has_four_sets_of_awkward_shapes():
    rows = sweep_rows(1)
    assert list(Counter(name.rpartition("/")[0] for name in {row.name for row in rows}).values()) == [40] * 4
    layers = {row.case.layer for row in rows}
    assert all(min(layer.weight_shape[:2]) >= 256 and layer.input_shape[0] % 8 for layer in layers)
    assert {(each.filter[0], each.stride) for each in layers if isinstance(each, Conv)} == {
        (taps, stride) for taps in (1, 3) for stride in (1, 2)
    }
    assert rows == sweep_rows(1)
    assert not layers & {row.case.layer for row in sweep_rows(0)}


def test_the_flags_of_the_sweep():
    for flags, seed in (("--sweep", 1), ("--sweep --seed 0", 0)):
        listed = succeed("bench suite --list --only sweep", flags).splitlines()
        assert [line.split()[0] for line in listed] == [row.name for row in sweep_rows(seed)]
    assert "Add --sweep" in run("bench suite --list --seed 0").errors


def test_each_set_of_the_sweep_is_summed_up():
    speedups = {"a": [2.0**power for power in range(-3, 8)], "b": [3.0, None], "c": [None]}
    rows = [
        suite.Outcome(f"sweep/{name}/{place}", "", result=each and {"speedup": each})
        for name, found in speedups.items()
        for place, each in enumerate(found)
    ]
    text = " ".join(str(suite.SuiteReport(Environment("GPU", 1, {}, None), rows)).split())
    assert text.endswith("sweep/a 11 4.00x 0.25x sweep/b 1 of 2 3.00x 3.00x sweep/c 0 of 1")


def test_the_papers_workloads():
    rows = paper_rows()
    assert len({row.name for row in rows}) == len(rows)
    kinds = Counter(type(row.case.layer) for row in suite.select(rows, ["shfl-bw"]))
    assert kinds == {Linear: 27, Conv: 2 * 22}


def test_a_folder_of_masks(tmp_path):
    (tmp_path / "0.9").mkdir()
    for name in ("0.9/bottleneck_2_block_group4_1_1.smtx", "attention.smtx", "notes.txt"):
        (tmp_path / name).write_text("2, 18, 1\n0 1 1\n5\n")
    rows = mask_rows(tmp_path)
    assert [row.case.layer for row in rows] == [Conv(1, 2, 2, (7, 7)), Linear(2, 18, 256)]
    assert [row.error for row in suite.run_suite(rows, CPU, tmp_path / "out.json").rows] == [None] * 2


def test_tetris_rows_are_those_of_the_masks_in_the_folder(tmp_path):
    (tmp_path / "rn50/0.9").mkdir(parents=True)
    (tmp_path / "rn50/0.9/bottleneck_2_block_group3_1_1.smtx").touch()
    layers = {row.name: row.case.layer for row in tetris_rows(tmp_path)}
    assert len(layers) == 7
    assert layers["split/90-group3-batch-32-fp16"] == Conv(32, 256, 256, (14, 14))
    assert layers["tetris/90-group3-batch-32-fp32"] == Conv(32, 256, 256, (14, 14))


def test_a_row_may_be_judged_against_a_rival(tmp_path):
    rows = [Row(name, replace(CASE, rivals=True), over=name) for name in ("torch CSR", "absent")]
    timed, absent = suite.run_suite(rows, CPU, tmp_path / "results.json").rows
    assert timed.result["speedup"] == timed.result["rivals"]["torch CSR"] / timed.result["microseconds"]
    assert absent.error == "absent failed: it was not timed"
