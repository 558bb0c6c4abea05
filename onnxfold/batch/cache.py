"""Remember finished models, in a file for each, so that workers need no lock and a kill loses nothing."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from onnxfold.batch.fingerprints import Fingerprint, confirm, take_fingerprint
from onnxfold.batch.task import Task
from onnxfold.installation import DISTRIBUTIONS
from onnxfold.pipeline import Options
from onnxfold.report.files import replace_text
from onnxfold.report.schema import ModelReport, new_report
from onnxfold.runtimes.catalog import RUNTIMES
from onnxfold.settings.options import PER_MODEL
from onnxfold.version import __version__

VERSION = 1
FOLDER = ".onnxfold-cache"
_PACKAGES = ("numpy", "onnx", *DISTRIBUTIONS)

Fingerprints = Mapping[str, Fingerprint]  # By path, from the folder of the model that the files belong to.


def entry_path(home: Path, output: Path) -> Path:
    name = hashlib.sha256(os.fsencode(output.relative_to(home).as_posix())).hexdigest()[:32]
    return home / FOLDER / f"{name}.json"


class Keys:
    """Sums up options, the files that they name, and the versions of what does the work. One for each run."""

    def __init__(self) -> None:
        self._digest_of = cache(_digest_of)

    def key_of(self, options: Options) -> str:
        settings = {name: getattr(options, name) for name, each in PER_MODEL.items() if each.changes_result}
        read = [each.files_in(settings.get(name)) for name, each in PER_MODEL.items() if each.files == "read"]
        contents = [self._digest_of(file) for files in read for file in files]
        packages = _packages(with_runtimes=bool(options.target or options.runtime))
        text = json.dumps([__version__, packages, settings, contents], default=str, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()


def _digest_of(path: Path, above: tuple[str, ...] = ()) -> list[str]:
    try:
        if not path.is_dir():
            return [f"{path}: {take_fingerprint(path).digest}"] if path.is_file() else []
        if (real := os.path.realpath(path)) in above:  # A link that leads back.
            return []
        return [line for entry in sorted(path.iterdir()) for line in _digest_of(entry, (*above, real))]
    except OSError:  # The run will say what is wrong with it, if it matters.
        return []


@cache
def _packages(with_runtimes: bool) -> list[str]:
    """Importing them would take longer than a batch that has nothing to do."""
    from importlib.metadata import distributions, entry_points

    plugins = [entry.dist for entry in entry_points(group="onnxfold.passes") if entry.dist]
    runtimes = [name for entry in RUNTIMES.values() for name in entry.distributions if with_runtimes]
    found = [package for name in (*_PACKAGES, *runtimes) for package in distributions(name=name)]
    return sorted({f"{package.name} {package.version}" for package in (*found, *plugins)})


def look_up(task: Task) -> ModelReport | None:
    """Return the report of the same work, if its source is unchanged and its output intact."""
    if task.entry is None or task.options.trace or task.options.save_after:  # These show the work itself.
        return None
    try:
        entry = json.loads(task.entry.read_bytes())
        if (entry["version"], entry["key"], entry["source"]) != (VERSION, task.key, task.source.name):
            return None
        report: ModelReport = entry["report"]
        old = [
            {name: Fingerprint(*item) for name, item in entry[side].items()} for side in ("read", "written")
        ]
        read = _confirmed(task.source.parent, old[0])
        written = _confirmed(task.output.parent, old[1]) if read else None
        if not read or written is None or new_report("").keys() - report.keys():
            return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):  # Whatever is damaged is redone.
        return None
    if [read, written] != old:  # Copied or checked out anew: the next run need not read it all again.
        _store(task, report, read, written)
    if report["exit_status"]:
        report["message"] = f"{task.source}{report['message'].removeprefix(report['source'])}"
    report["source"], report["cached"] = str(task.source), True
    report["output"] = report["output"] and str(task.output)
    return report


def _confirmed(folder: Path, old: Fingerprints) -> Fingerprints | None:
    new = {}
    for name, fingerprint in old.items():
        if (confirmed := confirm(folder / name, fingerprint)) is None:
            return None
        new[name] = confirmed
    return new


def fingerprints_of(files: Iterable[Path], model: Path) -> Fingerprints:
    return {os.path.relpath(file, model.parent): take_fingerprint(file) for file in files}


def record(task: Task, report: ModelReport, read: Fingerprints, written: Fingerprints) -> None:
    """Remember finished work, unless its source changed meanwhile or its check met a passing limit."""
    unchanged = _confirmed(task.source.parent, read)
    is_whole = bool(written) or report["output"] is None
    is_cut_short = any((found or {}).get("cut_short") for found in (report["check"], report["runtime"]))
    is_final = unchanged and is_whole and not is_cut_short
    # An entry without fingerprints never hits, and still marks the output as ours.
    _store(task, report, read if is_final else {}, written)


def copied(home: Path, copy: Path) -> str | None:
    """Return the digest that a package's file had when we copied it there."""
    try:
        entry = json.loads(entry_path(home, copy).read_bytes())
        return str(entry["copied"]) if entry["version"] == VERSION else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def record_copy(home: Path, copy: Path, digest: str) -> None:
    with suppress(OSError):  # The copy will only be taken for the user's own.
        replace_text(entry_path(home, copy), json.dumps({"version": VERSION, "copied": digest}))


def _store(task: Task, report: ModelReport, read: Fingerprints, written: Fingerprints) -> None:
    assert task.entry is not None
    entry = {
        "version": VERSION,
        "key": task.key,
        "source": task.source.name,
        "read": read,
        "written": written,
    }
    with suppress(OSError):  # The model is there; it will only be done again.
        replace_text(task.entry, json.dumps(entry | {"report": report}))
