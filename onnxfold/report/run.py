"""What every view is given, and the judgements on it that they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from onnxfold.report.blocks import Tone
from onnxfold.report.schema import ModelReport, PackageReport, RolledBack
from onnxfold.tuples import NamedTuple

Command = Literal["optimize", "verify"]


class Run(NamedTuple):
    models: Sequence[ModelReport]
    command: Command = "optimize"
    is_batch: bool = False
    packages: Sequence[PackageReport] = ()

    @property
    def exit_status(self) -> int:
        """The lowest status that is not 0, if there is one."""
        return min((model["exit_status"] for model in self.models if model["exit_status"]), default=0)


def tone_of(model: ModelReport) -> Tone:
    if model["exit_status"]:
        return "bad"
    return "good" if model["status"] == "verified" and not model["rolled_back"] else "doubt"


def message_of(model: ModelReport) -> str:
    """Return the model's message, without the file's name that starts an error."""
    if model["check"] is not None and model["message"].endswith(
        f"{model['status']}: {model['check']['reason']}"
    ):
        return str(model["check"]["reason"])
    return model["message"].removeprefix(f"{model['source']}: ")


def warnings_of(model: ModelReport) -> list[str]:
    """Return what the user must hear even when all is quiet."""
    warnings = list(model["warnings"])
    if not model["exit_status"]:
        if model["status"] == "unverified" and model["check"] is not None:
            warnings.append(f"unverified: {model['message']}")
        if rules := list(dict.fromkeys(item["rule"] for item in model["rolled_back"])):
            saved = all(item["repro"] for item in model["rolled_back"])
            offer = "" if saved else " --save-repro DIR saves a small model that reproduces it."
            warnings.append(f"rolled back {', '.join(rules)}, which changed the outputs.{offer}")
    return warnings


def describe_rollback(item: RolledBack) -> str:
    nodes = f" at {', '.join(map(repr, item['nodes'][:4]))}" if item["nodes"] else ""
    everywhere = " It is now left out everywhere." if item["everywhere"] else ""
    repro = f" Saved as {item['repro']}" if item["repro"] else ""
    return f"{item['rule']} ({item['pass_name']}){nodes}: {item['reason']}.{everywhere}{repro}"
