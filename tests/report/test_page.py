"""The HTML report, as a real browser sees it."""

import html
import json
import os
import re
import subprocess

import pytest

import onnxfold
from onnxfold.report.formats import page
from onnxfold.report.run import Run
from tests.commands import MODELS, required_program

_FLAGS = [
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
    "--disable-component-update", "--disable-sync", "--window-size=1200,900",
]  # fmt: skip
# It frames the reports, so that they are tested as they are written, with their own security policy.
_PROBE = """<body><pre id="found"></pre>
<iframe src="hostile.html"></iframe><iframe src="batch.html"></iframe>
<iframe src="real.html" width="1100"></iframe><iframe src="real.html" width="360"></iframe>
<script>onload = () => {
  const [hostile, batch, real, narrow] = [0, 1, 2, 3].map((index) => frames[index].document);
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const sorted = (column) => {
    all(batch, ".sortable button")[column].click();
    return all(batch, ".sortable a").map((link) => link.textContent[0]).join("");
  };
  const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const boxes = all(real, "svg rect").map((box) => box.getBoundingClientRect());
  const lines = (cell) => {
    const range = narrow.createRange();
    range.selectNodeContents(cell);
    return range.getClientRects().length;
  };
  found.textContent = JSON.stringify({
    title: hostile.title,
    active: all(hostile, "script, [src], [onerror], link").map((element) => element.tagName),
    text: hostile.querySelector("main").textContent,
    drawn: all(hostile, "svg text").map((label) => label.textContent),
    orders: [sorted(2), sorted(2), sorted(0)],
    rules: all(real, "figure b").map((name) => name.textContent),
    operators: all(real, "figure .before .operator text").map((label) => label.textContent),
    lines: Object.fromEntries(all(narrow, "td:first-child").map((cell) => [cell.textContent, lines(cell)])),
    overlaps: boxes.filter((a) => boxes.some((b) => a !== b && overlap(a, b))).length,
  });
};</script>"""


@pytest.fixture
def browse(tmp_path):
    def run(pages):
        for name, text in {**pages, "probe": _PROBE}.items():
            (tmp_path / f"{name}.html").write_bytes(text.encode())
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
        command = [required_program("chromium"), *_FLAGS, *as_root, f"--user-data-dir={tmp_path / 'profile'}"]
        command += ["--allow-file-access-from-files", "--dump-dom", (tmp_path / "probe.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=240, check=True).stdout
        return json.loads(html.unescape(re.search('<pre id="found">(.*?)</pre>', dom, re.DOTALL)[1]))

    return run


def test_reports_in_chromium(browse, hostile_report, batch_reports):
    (real,) = onnxfold.optimize(MODELS / "cnn_batchnorm.onnx", verify=False).report["models"]
    runs = {"hostile": Run([hostile_report]), "batch": Run(batch_reports, is_batch=True), "real": Run([real])}
    found = browse({name: page.render(run) for name, run in runs.items()})

    assert found["title"].startswith('onnxfold: "></svg><script>')
    assert found["active"] == ["SCRIPT"]
    assert "'<script>'" in found["text"] and "<script>" in found["drawn"]

    assert found["orders"] == ["cdab", "adcb", "abcd"]

    assert sorted(found["rules"]) == sorted(sample["rule"] for sample in real["samples"])
    assert "BatchNormalization" in found["operators"]
    assert found["overlaps"] == 0
    assert found["lines"]["BatchNormalization"] == max(found["lines"].values()) == 1


def test_a_batch_page_holds_no_markup_from_a_model(hostile_report):
    text = page.render(Run([hostile_report], is_batch=True))
    assert text.count("<script") == 1 and "<img" not in text and "http" not in text.replace("http-equiv", "")
