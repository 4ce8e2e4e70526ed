"""The HTML page, as a browser shows it."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import safedist
from harness.browser import evaluate, needs_browser
from safedist._commands.report.html.page import render_page
from safedist._core.migration import read_snapshot
from safedist._findings.judge import judge
from safedist._findings.report import Report

SAMPLE = json.loads((Path(__file__).parents[1] / "samples" / "report-1.json").read_text())
MEASURES = """{
    overflow: document.documentElement.scrollWidth - innerWidth,
    height: document.documentElement.scrollHeight,
    background: getComputedStyle(document.body).backgroundColor,
    text: getComputedStyle(document.querySelector("h1")).color,
    titles: [...document.querySelectorAll("h2")].map(e => e.textContent),
    cells: document.querySelectorAll(".small i").length,
    blamed: [...document.querySelectorAll(".host i.culprit")].map(e => e.textContent),
    parted: [...document.querySelectorAll("td.parted b")].map(e => e.textContent),
    arcs: document.querySelectorAll(".arc").length,
    loaded: performance.getEntriesByType("resource").length,
}"""


def page_of(job):
    page = job.folder / "page.html"
    command = [sys.executable, "-m", "safedist", "report", job.folder, "--html", page]
    subprocess.run(command, check=True, capture_output=True, timeout=60)
    return page


def large_report(size, culprit):
    """The sample's culprit and its waiter, in a job of this size."""
    states = [read_snapshot(state) for state in SAMPLE["ranks"]]
    stuck, waiter = sorted(states, key=lambda state: state.rank not in SAMPLE["culprits"])[:2]
    for state in (stuck, waiter):
        state.positions["world"].members = f"0-{size - 1}"
    ranks = [copy.copy(stuck if rank == culprit else waiter) for rank in range(size)]
    for rank, state in enumerate(ranks):
        state.rank, state.host = rank, f"gpu-{rank // 8:03}"
    return judge(ranks).report


@needs_browser
@pytest.mark.slow
def test_a_mismatch_of_two_ranks_in_light_and_dark(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        for _ in range(30):
            dist.all_reduce(torch.ones(3))
        dist.barrier() if rank else dist.all_reduce(torch.ones(3))

    page = page_of(job.run(script))
    light, dark = (evaluate(page, MEASURES, dark, (600, 900)) for dark in (False, True))
    assert (light["background"], dark["background"]) == ("rgb(255, 255, 255)", "rgb(20, 23, 28)")
    assert light["text"] != dark["text"]
    assert (light["overflow"], light["loaded"], light["blamed"]) == (0, 0, ["0", "1"])
    assert sorted(light["parted"]) == ["all_reduce #31", "barrier #31"]


@needs_browser
@pytest.mark.slow
def test_4096_ranks_fit_a_few_screens(tmp_path):
    page = tmp_path / "page.html"
    page.write_text(render_page(large_report(4096, 2777), "job"), "utf-8")
    seen = evaluate(page, MEASURES)
    assert (seen["cells"], seen["blamed"], seen["arcs"], seen["overflow"]) == (4096, ["2777"], 1, 0)
    assert len(seen["titles"]) == 6
    assert seen["height"] < 3000


@needs_browser
@pytest.mark.slow
def test_every_name_from_the_job_stays_text(tmp_path):
    markup = '"></title></style><img src=x onerror="window.ran=1">'
    structure = ("members", "ranks", "presence", "phase", "evidence", "recent")

    def marked(value, key=""):
        if isinstance(value, dict):
            return {
                k + markup * (key == "hosts"): marked(v, key if key == "hosts" else k)
                for k, v in value.items()
            }
        if isinstance(value, list):
            return [marked(item) for item in value]
        is_name = isinstance(value, str) and key not in (*structure, "hosts", "group")
        return value + markup if is_name else value

    page = tmp_path / "page.html"
    report = Report.from_dict(marked(large_report(4, 1).to_dict()))
    page.write_text(render_page(report, markup, markup), "utf-8")
    found = "[window.ran, document.images.length, document.title, document.body.innerText]"
    ran, images, title, text = evaluate(page, found)
    assert (ran, images) == (None, 0)
    assert title.endswith(markup)
    assert text.count(markup) > 20


def test_the_page_has_the_model_diff(job):
    def script(rank):
        safedist.init("gloo", timeout=600)
        layers = nn.ModuleDict({"body": nn.Linear(2, 2)})
        layers.update({"<head>": nn.Linear(2, 5)} if rank == 2 else {})
        safedist.wrap_ddp(layers)

    text = page_of(job.run(script, 3)).read_text("utf-8")
    assert "How the models differ" in text
    assert "<ins>+ &lt;head&gt;.weight" in text
