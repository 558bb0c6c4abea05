"""Find the models that files, folders and globs stand for, and give each an output of its own."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path

from onnxfold.batch.cache import entry_path
from onnxfold.errors import OptionError, OutputError
from onnxfold.settings.globs import has_wildcards
from onnxfold.settings.output_names import OUTPUT_SUFFIX, default_output, is_glob
from onnxfold.tuples import NamedTuple

_MODEL_SUFFIX = ".onnx"


class Found(NamedTuple):
    path: Path
    root: Path  # The folder that was named, the fixed start of the glob, or the named file's folder.
    named: bool = False
    in_folder: bool = False  # Its root was named, and so is meant as a whole.


class Placed(NamedTuple):
    source: Path
    output: Path
    home: Path  # The folder that holds the output's cache.
    root: Path | None = None  # The folder that was named, if one was.


class Discovery(NamedTuple):
    models: list[Placed]
    problems: dict[str, str]  # Why a source, or a folder in it, gave no model.


def discover(sources: Sequence[str], output: str | None) -> Discovery:
    folder = None if output is None else _output_folder(output)
    problems: dict[str, str] = {}
    found: dict[Path, Found] = {}
    for source in sources:
        models = [item for item in _expand(source, problems) if item.named or not is_ours(item, folder)]
        if not models:
            cause = "no model matches it" if is_glob(source) else "it holds no .onnx file"
            problems.setdefault(source, f"{source}: {cause}, leaving aside onnxfold's own outputs.")
        for item in models:
            found.setdefault(_identity(item.path), item)
    # A shell's glob names the outputs of the last run as well.
    if folder is None:
        ours = {_identity(default_output(item.path)) for item in found.values()}
        items = [item for identity, item in found.items() if identity not in ours]
    else:
        items = [item for item in found.values() if not _has_entry(folder, item.path)] or list(found.values())
    placed = _place(items, folder)
    _refuse_clashes(placed)
    return Discovery(placed, problems)


def find_models(sources: Sequence[str]) -> tuple[list[Path], dict[str, str]]:
    """Return every model, our own outputs too, and why a source gave none."""
    problems: dict[str, str] = {}
    found: dict[Path, Path] = {}
    for source in sources:
        models = [item.path for item in _expand(source, problems)]
        if not models:
            cause = "no model matches it" if is_glob(source) else "it holds no .onnx file"
            problems.setdefault(source, f"{source}: {cause}.")
        for model in models:
            found.setdefault(_identity(model), model)
    return list(found.values()), problems


def _output_folder(output: str) -> Path:
    folder = Path(output)
    if not os.path.isdir(folder):
        if folder.suffix.lower() == _MODEL_SUFFIX and not output.endswith(("/", os.sep)):
            raise OptionError(f"-o {output}: for a folder, a glob or several files, name a folder.")
        if os.path.lexists(folder):
            raise OutputError(f"{output}: it is a file, and a batch needs a folder. Choose another output.")
    return folder


def _expand(source: str, problems: dict[str, str]) -> Iterator[Found]:
    path = Path(source)
    if is_glob(source):
        path = Path(os.path.expanduser(source))
        fixed = list(takewhile(lambda part: not has_wildcards(part), path.parts))
        root, patterns = Path(*fixed), path.parts[len(fixed) :]
    elif os.path.isdir(path):
        root, patterns = path, ()
    else:
        yield Found(path, path.parent, named=True)
        return
    yield from (Found(file, root, in_folder=not patterns) for file in _walk(root, patterns, problems, set()))


def _walk(
    folder: Path, patterns: Sequence[str], problems: dict[str, str], seen: set[tuple[str, int]]
) -> Iterator[Path]:
    """Yield the models under a folder that the patterns lead to. Unlike `glob`, it survives looped links."""
    visit = (os.path.realpath(folder), len(patterns))
    if visit in seen:
        return
    seen.add(visit)
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        problems[str(folder)] = f"{folder}: cannot be read: {error.strerror}."
        return
    deep = bool(patterns) and patterns[0] == "**"
    if deep and len(patterns) > 1:
        yield from _walk(folder, patterns[1:], problems, seen)
    pattern = patterns[0] if patterns else "*"
    for name in names:
        if (name.startswith(".") and not pattern.startswith(".")) or not fnmatch(name, pattern):
            continue
        if os.path.isdir(folder / name):
            yield from _walk(folder / name, patterns if deep else patterns[1:], problems, seen)
        elif len(patterns) <= 1 and _is_model_name(name, pattern):
            yield folder / name


def _is_model_name(name: str, pattern: str) -> bool:
    """A pattern that spells out a suffix, as `*.pb` does, vouches for its files."""
    return name.lower().endswith(_MODEL_SUFFIX) or Path(pattern).suffix[1:].isalnum()


def is_ours(item: Found, folder: Path | None) -> bool:
    """Tell whether a file that nobody named is an output, of this run or an earlier one."""
    if item.path.name.lower().endswith(OUTPUT_SUFFIX):
        return True
    # A folder of outputs that is named as the source is meant; one that is only come across is not.
    below_root = [item.root / parent for parent in item.path.relative_to(item.root).parents[:-1]]
    real = folder and os.path.realpath(folder)
    return any(os.path.realpath(parent) == real or _has_entry(parent, item.path) for parent in below_root)


def _has_entry(home: Path, file: Path) -> bool:
    home, file = Path(os.path.abspath(home)), Path(os.path.abspath(file))
    return file.is_relative_to(home) and os.path.exists(entry_path(home, file))


def _identity(path: Path) -> Path:
    """A link to a file is a model of its own, as each in a Hugging Face snapshot is."""
    return Path(os.path.realpath(path.parent), path.name)


def _place(items: Sequence[Found], folder: Path | None) -> list[Placed]:
    if folder is None or not items:
        return [_placed(item, default_output(item.path), item.path.parent) for item in items]
    try:
        common = os.path.commonpath([os.path.abspath(item.root) for item in items])
    except ValueError:
        raise OptionError(
            "The sources lie on several drives, so no tree holds them. Run each apart."
        ) from None
    return [_placed(item, folder / os.path.relpath(item.path, common), folder) for item in items]


def _placed(item: Found, output: Path, home: Path) -> Placed:
    return Placed(item.path, output, home, item.root if item.in_folder else None)


def _refuse_clashes(placed: Sequence[Placed]) -> None:
    sources = {Path(os.path.realpath(item.source)): item.source for item in placed}  # Behind a link too.
    sources |= {_identity(item.source): item.source for item in placed}
    taken: dict[str, Path] = {}
    for source, output, *_ in placed:
        if (victim := sources.get(_identity(output))) is not None:
            raise OptionError(
                f"The output of {source} would replace the source {victim}. "
                "Choose another folder, or leave out -o to get NAME.opt.onnx."
            )
        # The outputs may well be copied to Windows or macOS, which take these for one name.
        name = unicodedata.normalize("NFC", str(_identity(output))).casefold()
        if (other := taken.setdefault(name, source)) != source:
            raise OptionError(f"{other} and {source} would both be written to {output}. Rename one of them.")
