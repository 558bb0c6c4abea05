"""The JUnit XML report: a test case for each model."""

from __future__ import annotations

from xml.etree import ElementTree

from click import unstyle

from onnxfold.report import content
from onnxfold.report.formats import terminal
from onnxfold.report.run import Command, Run, message_of
from onnxfold.report.schema import ModelReport
from onnxfold.report.text import plain

ROWS = 30


def render(run: Run) -> str:
    kinds = [_kind(model) for model in run.models]
    totals = {
        "tests": str(len(kinds)),
        "failures": str(kinds.count("failure")),
        "errors": str(kinds.count("error")),
        "skipped": str(kinds.count("skipped")),
        "time": f"{sum(map(_seconds, run.models)):.3f}",
    }
    root = ElementTree.Element("testsuites", {"name": "onnxfold", **totals})
    suite = ElementTree.SubElement(root, "testsuite", {"name": f"onnxfold {run.command}", **totals})
    suite.extend(_case(model, run.command) for model in run.models)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _kind(model: ModelReport) -> str | None:
    """An unverified model is skipped, so that it neither fails a job nor counts as a pass."""
    if model["exit_status"]:
        return "error" if model["status"] == "error" else "failure"
    return "skipped" if model["status"] == "unverified" else None


def _seconds(model: ModelReport) -> float:
    return 0.0 if model["cached"] else model["seconds"]


def _case(model: ModelReport, command: Command) -> ElementTree.Element:
    name = plain(content.title_of(model, command))
    case = ElementTree.Element(
        "testcase", classname=f"onnxfold.{command}", name=name, time=f"{_seconds(model):.3f}"
    )
    if kind := _kind(model):
        outcome = ElementTree.SubElement(case, kind, message=plain(f"{model['status']}: {message_of(model)}"))
        if kind != "skipped":
            outcome.set("type", model["status"])
            outcome.text = plain(model["message"])
    details = unstyle(terminal.render(content.document_blocks(model, command, ROWS)))
    # Jenkins and GitLab would take this for a request to attach a file.
    ElementTree.SubElement(case, "system-out").text = details.replace("[[ATTACHMENT|", "[ [ATTACHMENT|")
    return case
