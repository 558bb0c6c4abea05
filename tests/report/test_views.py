import json
import re
from xml.etree import ElementTree

import pytest
from click import unstyle
from markdown_it import MarkdownIt  # Comes with rich.

from onnxfold.report import content, files, text
from onnxfold.report.blocks import Table
from onnxfold.report.formats import junit, markdown, terminal
from onnxfold.report.run import Run, warnings_of
from onnxfold.report.schema import Remark, new_report


def test_the_terminal_gets_no_control_character_from_a_model(hostile_report):
    shown = terminal.render(content.terminal_blocks(Run([hostile_report])))
    assert re.sub(r"\x1b\[\d+m|\n", "", shown).isprintable()
    assert r"a|b\n# [x](y) `c` *d* [bold red] \x1b[2J\x00\u202e" in shown


def test_columns_align_by_the_cells_that_letters_take():
    shown = unstyle(
        terminal.render([Table("", ("Name", "N"), [("\u6a21\u578b\u540d", "1"), ("a", "22")], (1,))])
    )
    assert shown.splitlines() == ["Name     N", "\u6a21\u578b\u540d   1", "a       22"]


@pytest.mark.parametrize("is_batch", [False, True])
def test_markdown_shows_names_and_does_nothing_else(hostile_report, is_batch):
    page = MarkdownIt().enable("table").render(markdown.render(Run([hostile_report], is_batch=is_batch)))
    ours = {"h2", "h3", "p", "strong", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", page)) <= ours
    assert r"a|b\n# [x](y) `c` *d* [bold red]" in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    "name", ["https://example.com/a|`b\\", "@someone", "www.example.com", "#12", ":smile:"]
)
def test_markdown_links_nothing(name):
    page = MarkdownIt().enable("table").render(f"| {markdown.escape(name)} |\n|---|")
    assert re.sub("</?code>", "", re.search("<th>(<code>.*)</th>", page)[1]) == name


def test_junit_and_json_stay_well_formed(hostile_report, tmp_path):
    case = ElementTree.fromstring(junit.render(Run([hostile_report])).encode()).find("testsuite/testcase")
    assert "<script>" in case.get("name") and "Identity" in case.findtext("system-out")
    files.write_report(tmp_path / "report.json", Run([hostile_report]))
    assert json.loads((tmp_path / "report.json").read_bytes())["models"] == [hostile_report]


def test_junit_tells_failures_from_errors_and_skips(batch_reports):
    suite = ElementTree.fromstring(junit.render(Run(batch_reports, is_batch=True))).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["4", "1", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "error", "skipped", "failure"]
    assert suite[3][0].get("message") == "gate-failed: because"


def test_a_long_operator_table_still_adds_up():
    counts = {f"Op{number}": number for number in range(1, 31)}
    report = new_report("m") | {"operators_before": counts, "nodes_before": 465, "nodes_after": 0}
    *rows, nodes, _ = content.operator_table(report, "optimize", limit=5).rows
    assert [row[0] for row in rows] == ["Op30", "Op29", "Op28", "Op27", "Op26", "(25 others)"]
    assert sum(int(row[1]) for row in rows) == int(nodes[1])


def test_nodes_with_one_reason_share_a_line():
    remarks = [Remark(source="p", node=f"n{number}", operator="GRU", reason="why") for number in range(9)]
    assert content.grouped(remarks) == ["why (GRU 'n0', 'n1', 'n2', and 6 more)"]


def test_a_rollback_is_a_warning_that_offers_a_small_model(hostile_report):
    assert "--save-repro DIR" in warnings_of(hostile_report)[-1]


def test_numbers():
    assert [text.size(n) for n in (0, 999, 999_600, 1_234_567_890)] == ["0 B", "999 B", "1 MB", "1.23 GB"]
    assert [text.change(1000, n) for n in (1000, 990, 500, 1, 3000)] == [
        "",
        "-1.0%",
        "-50%",
        "-99.9%",
        "+200%",
    ]
    assert len(text.plain("x" * 10**6)) < 3000
