import json
import shutil
from html.parser import HTMLParser

import pytest

import dist_ssl
from tests.rigs.jobs import ROOT, Job, rows
from tests.rigs.runs import TINY, contents

MARKUP = "<img src=x onerror=alert(1)> [red]é"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_runs_as_json_a_table_and_a_page(tmp_path, photos, test_photos):
    runs, labelled = tmp_path / "runs", {"eval.train": photos, "eval.test": test_photos}
    first, second, stored = runs / "a", runs / "deeper" / MARKUP, runs / "old"
    common = {"data.train": photos, "train.steps": 4, "train.batch_size": 8}
    dist_ssl.train(TINY, common | labelled | {"run_dir": first, "eval.every_epochs": 0.2})
    dist_ssl.train(TINY, common | {"run_dir": second, "optim.lr": 0.01, "train.stop_at_step": 2})
    shutil.copytree(ROOT / "tests/stored/1/run", stored)
    (runs / "latest").symlink_to(first)
    scores = dist_ssl.evaluate(second, labelled | {"eval.k": 3})
    before = contents(runs)

    found = json.loads(Job("compare", first, runs, "--json").succeeds().stdout)
    assert [row["run"] for row in found] == list(map(str, (first, second, stored)))
    one, two, old = found
    assert [(row["state"], row["step"]) for row in found] == [
        ("finished", 4),
        ("paused", 2),
        ("paused", 3),
    ]
    knn = [row["knn_top1"] for row in rows(first, "knn_top1")]
    assert [one[moment]["knn_top1"] for moment in ("start", "best", "end")] == [
        knn[0],
        max(knn),
        knn[-1],
    ]
    seconds = sum(8 / row["images_per_s"] for row in rows(first))
    assert one["seconds"] == pytest.approx(seconds, abs=1e-3) and old["seconds"] > 0
    assert (one["eval"], two["eval"], two["start"]) == (None, scores, None)
    assert (one["settings"]["optim.lr"], two["settings"]["optim.lr"]) == (0.001, 0.01)
    assert two["settings"]["eval.k (eval)"] == 3
    assert not {"run_dir", "seed", "method.temperature"} & one["settings"].keys()

    page = tmp_path / "out/runs.html"
    wide = Job("compare", first, second, "--html", page, env={"COLUMNS": 999})
    titles, *lines = wide.succeeds().stdout.splitlines()
    assert len(lines) == 2 and lines[1].startswith(str(second)) and "optim.lr=0.01" in lines[1]
    assert lines[1][titles.index("linear") :].startswith(f"{scores['linear_top1']:.1f} ± ")
    for width in (40, 80):
        narrow = Job("compare", first, second, env={"COLUMNS": width}).succeeds().stdout
        assert max(map(len, narrow.splitlines())) <= width
        assert all(word in "".join(narrow.split()) for word in " ".join(lines).split())
    parsed = Page(page.read_text())
    assert MARKUP in parsed.text and not {"img", "script", "link"} & set(parsed.tags)
    assert parsed.tags.count("svg") < parsed.tags.count("polyline") < 2 * parsed.tags.count("svg")
    assert contents(runs) == before

    dist_ssl.train(TINY, common | {"run_dir": second, "optim.lr": 0.01})
    assert json.loads(Job("compare", second, "--json").succeeds().stdout)[0]["eval"] is None


def test_mistakes(tmp_path, unbroken):
    assert "holds no run folder" in Job("compare", tmp_path).fails()
    assert "does not exist" in Job("compare", unbroken, tmp_path / "absent").fails()
    assert "does not end in .html" in Job("compare", unbroken, "--html", tmp_path / "a").fails()
