"""`python -m benchmarks.gpu`, as it runs on a CPU."""

import time

import pytest
from conftest import REPOSITORY


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks import gpu

    return gpu


def results(lines):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    assert {len(row) for row in cells} == {3}
    return {check: (result, details) for check, result, details in cells}


def test_without_pytorch_it_checks_the_rest_and_names_what_it_left_out(gpu, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    status = gpu.main([])
    table = results(capsys.readouterr().out.splitlines())
    assert status == 0, table
    assert table["Killed and resumed"] == ("ok", "Bit for bit.")
    passed = [check for check, (result, _) in table.items() if result == "ok"]
    assert passed[:2] == ["Main job", "Killed and resumed"]
    assert [check.split()[-1] for check in passed[2:]] == ["float32", "bfloat16"]
    assert [check for check in table if table[check][0] == "left out"] == list(gpu.RACES)


def test_a_check_that_outlasts_the_time_is_stopped(gpu, tmp_path):
    table = results(gpu.run_together([["main_job"]], tmp_path, time.monotonic()))
    assert table == {"main_job": ("left out", "The time ran out. Raise --minutes.")}


@pytest.mark.slow
def test_the_races_agree_with_timm(gpu, tmp_path):
    pytest.importorskip("timm")
    table = results(gpu.run_together([gpu.RACES], tmp_path, time.monotonic() + 1800))
    assert {check: result for check, (result, _) in table.items()} == dict.fromkeys(gpu.RACES, "ok")
