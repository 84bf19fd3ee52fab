import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from torch import nn

import lightning_cfg as lc
from lightning_cfg.reporting.html.page import render_report
from tests.reporting.example_runs import MARKUP, PASSWORD, save_config, save_run
from tests.support import Regressor

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,900",
]


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def dump_chromium_dom(page, *flags):
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile = f"--user-data-dir={Path('profile').resolve()}"
    command = [
        CHROMIUM,
        *CHROMIUM_FLAGS,
        *sandbox,
        profile,
        *flags,
        "--dump-dom",
        Path(page).resolve().as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def save_markup_run():
    model = Regressor()
    model.add_module('"><script>alert(1)</script>', nn.Linear(30, 30))
    return save_run("odd.ckpt", model, {"note": MARKUP, MARKUP: 1, "password": PASSWORD})


def test_report_two_runs_contains_facts_and_differences(runs, program):
    assert program("report", "runs/base", "runs/wide").status == 0
    page = Path("report.html").read_text(encoding="utf-8")
    texts = ParsedPage(page).texts
    assert {
        "TiedModel",
        "0-47",
        "⇄ echo.weight",
        "base.yaml:8",
        "runs/${name}",
        "0.01",
        "0.02",
        "Frozen parameters",
    } <= set(texts)
    assert page == render_report(lc.read_snapshot("runs/base"), lc.read_snapshot("runs/wide"))
    assert PASSWORD not in page
    assert program("report", "stock/version_0").status == 0  # An earlier report is replaced.
    assert "frozen state unknown" in Path("report.html").read_text(encoding="utf-8")


def test_report_markup_in_record_stays_text(runs):
    page = render_report(lc.read_snapshot(save_markup_run()), lc.read_snapshot("stock/version_0/checkpoints"))
    parsed = ParsedPage(page)
    assert not parsed.tags & {"script", "img", "link", "a", "iframe"} and not parsed.attributes & {
        "src",
        "href",
    }
    assert not re.search(r"url\(|@import|[\x1b\x9b\u202e]", page) and PASSWORD not in page
    assert '"><script>alert(1)</script>' in parsed.texts


def test_render_report_distinct_blocks_bounds_page_size():
    torch.save(
        {f"layer{index}.weight": torch.empty(index + 1, device="meta") for index in range(6000)}, "a.pt"
    )
    page = render_report(lc.read_snapshot("a.pt"))
    assert "and 3,000 more" in page and len(page) < 3_000_000


@needs_chromium
@pytest.mark.slow
def test_report_in_chromium_executes_no_stored_text(program):
    program("report", save_markup_run())
    dom = dump_chromium_dom("report.html", f"--screenshot={Path('page.png').resolve()}")
    assert "<title>odd.ckpt</title>" in dom and "<script" not in re.sub(r'title="[^"]*"', "", dom)
    assert "&lt;script&gt;document.title='ran'" in dom
    assert Path("page.png").stat().st_size > 10_000


MEASUREMENT_SCRIPT = """
const leaves = [...document.querySelectorAll(".leaf")].map(leaf => {
  const box = leaf.getBoundingClientRect(), style = getComputedStyle(leaf);
  return [leaf.title.split(" ")[0], [box.width * box.height, style.backgroundColor, style.backgroundImage]];
});
const group = document.querySelector("details[open]"), heights = [group.offsetHeight];
group.querySelector("summary").click();
heights.push(group.offsetHeight);
const outside = getComputedStyle(document.getElementById("outside"));
document.title = JSON.stringify({
  leaves: Object.fromEntries(leaves), heights, outside: [outside.display, outside.backgroundColor],
  overflow: document.documentElement.scrollWidth > innerWidth, ran: window.document.title,
});
"""


@needs_chromium
@pytest.mark.slow
def test_render_inline_in_chromium_lays_out_blocks():
    model = Regressor()
    model.big = nn.Linear(100, 90, bias=False).requires_grad_(False)
    model.small = nn.Linear(100, 30, bias=False)
    model.echo = nn.Linear(100, 30, bias=False)
    model.echo.weight = model.small.weight
    model.nested = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 3))
    view = lc.read_snapshot(save_run("a.ckpt", model, {"note": MARKUP + "x" * 500}))._repr_html_()
    host = f'<meta charset="utf-8"><p id="outside" class="row frozen"></p>{view}'
    host += f"<script>{MEASUREMENT_SCRIPT}</script>"
    Path("host.html").write_text(f"<!doctype html>{host}", encoding="utf-8")
    actual = json.loads(html.unescape(re.search("<title>(.*?)</title>", dump_chromium_dom("host.html"))[1]))
    (big, frozen_color, plain), (small, trainable_color, hatched) = (
        actual["leaves"]["big"],
        actual["leaves"]["small"],
    )
    assert big / small == pytest.approx(3, rel=0.1)
    assert frozen_color != trainable_color and plain == "none" and "gradient" in hatched
    assert actual["heights"][0] > actual["heights"][1]
    assert actual["outside"] == ["block", "rgba(0, 0, 0, 0)"] and not actual["overflow"] and not actual["ran"]


def test_report_maximum_config_depth_renders(program):
    config = "innermost"
    for _ in range(190):
        config = {"key": config}
    assert program("report", save_config("a.ckpt", config)).status == 0
    assert "innermost" in Path("report.html").read_text(encoding="utf-8")
