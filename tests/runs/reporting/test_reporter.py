"""Faults in reporting stop nothing, and the curves stand alone."""

import re

import pytest

from dist_ssl.config.loading import load_config
from dist_ssl.runs.metrics import read_rows
from dist_ssl.runs.reporting.curves import Curves
from dist_ssl.runs.reporting.reporter import Reporter
from dist_ssl.storage.disk import Disk
from tests.rigs.jobs import column
from tests.rigs.runs import TINY


def report_a_run(run_dir, resumed_at=None):
    reporter = Reporter(Disk(run_dir), load_config(str(TINY), []), 4, resumed_at, "id")
    for step in (1, 2):
        reporter.log({"step": step, "loss": 1 / step})
        reporter.picture("neighbours", f"neighbours-{step:08d}.jpg", b"jpeg", step)
        reporter.log({"step": step, "knn_top1": 50})
    reporter.write_last_report("finished", 2, None)
    return reporter


def test_stray_files_are_neither_shown_nor_removed(tmp_path, capsys):
    (tmp_path / "pictures/neighbours-00000009.jpg").mkdir(parents=True)
    strays = [
        tmp_path / f"pictures/neighbours-{ending}.jpg" for ending in ("00000000 copy", "", "²")
    ]
    for path in strays:
        path.touch()
    report_a_run(tmp_path).close()
    assert re.findall(r"Step (\d+)", (tmp_path / "report.html").read_text()) == ["1", "2"]
    assert all(path.exists() for path in strays) and not capsys.readouterr().err


def test_each_fault_is_said_once_and_only_the_record_raises(tmp_path, capsys):
    (tmp_path / "report.html").mkdir()
    (tmp_path / "pictures").touch()
    reporter = report_a_run(tmp_path)
    for _ in range(2):
        with reporter.guard("Drawing the pairs"):
            raise IndexError("no such view")
    said = capsys.readouterr().err
    assert sorted(re.findall(r"Warning: (.*?) failed", said)) == [
        "Drawing the pairs",
        "Drawing the report",
        "Saving a picture",
    ]
    assert "no such view" in said and column(tmp_path, "loss") == [1, 0.5]
    reporter.close()
    with pytest.raises(ValueError, match="closed file"):
        reporter.log({"step": 3, "loss": 0})


def test_the_curves_are_the_reports_and_style_nothing_else(tmp_path):
    assert "<svg" not in Curves(read_rows(tmp_path)).html()
    report_a_run(tmp_path).close()
    fragment = Curves(read_rows(tmp_path)).html()
    assert fragment.count("<svg") == 2 and fragment in (tmp_path / "report.html").read_text()
    rules = re.search(r"<style>(.*)</style>", fragment, re.S)[1].strip().split("}")[:-1]
    assert all(re.match(r"\s*\.dist-ssl-curves [^,]*{", rule) for rule in rules)
    assert not re.search(r"<(html|body|script|link)|http|var\(", fragment)
