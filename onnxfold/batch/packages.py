"""After a batch, copy beside its outputs what their clients need: configs, tokenizers, vocabularies."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from onnxfold.batch import cache
from onnxfold.batch.discovery import Found, Placed, is_ours
from onnxfold.batch.fingerprints import take_fingerprint
from onnxfold.batch.package_files import (
    HIDDEN,
    is_package,
    named_by_configs,
    package_of,
    read_config,
    why_needless,
    with_weight_counts,
)
from onnxfold.report.schema import ModelReport, PackageReport
from onnxfold.settings.output_names import OUTPUT_SUFFIX

_OUTSIDE = "a link that leaves the folder or leads to a hidden file"
_NO_PACKAGE = "not in a model package"
_CONFIG_SUFFIXES = (".json", ".txt", ".yaml", ".yml")
_BROWSER_BYTES = 2**31  # The largest file that a browser's ArrayBuffer is sure to hold.


def complete_packages(
    models: Sequence[Placed], reports: Mapping[Path, ModelReport], mirrored: bool
) -> list[PackageReport]:
    """Return a report for each folder with something to tell. `mirrored` says that there is an `-o`."""
    written = [model for model in models if reports[model.source]["output"] is not None]
    owners = {m.source: package_of(m.source, m.root) if m.root else None for m in written}
    packages = set(filter(None, owners.values()))
    groups: dict[Path, list[Placed]] = {}
    for model in written:
        around = [folder for folder in model.source.parents if folder in packages]
        groups.setdefault(around[-1] if around else model.source.parent, []).append(model)
    sources = {model.source for model in models}
    done = []
    for folder, members in groups.items():
        copier = _Copier(folder, members, sources)
        if mirrored and folder in packages:
            copier.copy_package()
        else:
            copier.copy_sidecars()
            copier.explain_the_rest(mirrored, folder in packages)
        done.append(copier.report)
    return [each for each in done if each["copied"] or each["left_out"] or each["warnings"] or each["errors"]]


class _Copier:
    """Serves one folder, whose `members` are the models that were written."""

    def __init__(self, folder: Path, members: Sequence[Placed], sources: set[Path]) -> None:
        self._folder, self._members, self._sources = folder, members, sources
        first = members[0]
        self._home, self._root = first.home, first.root or folder
        self._output = first.output.parents[len(first.source.relative_to(folder).parts) - 1]
        self._bounds = Path(os.path.realpath(self._root))
        self.report = PackageReport(
            source=str(folder), output=str(self._output), copied=[], left_out={}, warnings=[], errors=[]
        )

    def copy_sidecars(self) -> None:
        """Piper reads NAME.onnx.json, wherever the model lies."""
        for model in self._members:
            if os.path.lexists(sidecar := Path(f"{model.source}.json")):
                self._copy(sidecar, Path(f"{model.output}.json"))

    def explain_the_rest(self, mirrored: bool, is_whole: bool) -> None:
        if not any(model.root for model in self._members):
            return
        above = Path(os.path.abspath(self._folder)).parent
        if is_whole:
            self._warn("its client goes on loading the sources. -o FOLDER writes a package of the results.")
        elif mirrored and self._folder == self._root and is_package(above):
            self._warn(f"its configs lie in {above}. Name that folder to have them copied.")
        elif mirrored:
            for file in self._entries(self._folder):
                if file.suffix in _CONFIG_SUFFIXES and not file.name.endswith(".onnx.json"):
                    self._leave(file, why_needless(file) or _NO_PACKAGE)

    def copy_package(self) -> None:
        from onnxfold.io.write.neighbours import weights_of

        files = list(self._walk(self._folder, ()))
        named = {name for folder in {file.parent for file in files} for name in named_by_configs(folder)}
        models = {file for file in files if file.suffix.lower() == ".onnx"}
        as_they_are = (named & models) - self._sources
        weights = {
            model: {Path(os.path.normpath(file)) for file in weights_of(model) or ()} for model in models
        }
        needed = (named - self._sources).union(*(weights[model] for model in as_they_are))
        replaced = set().union(*weights.values()) | {model.source for model in self._members}
        for file in files:
            plain = Path(os.path.normpath(file))
            if needed.isdisjoint((file, plain)):
                if not replaced.isdisjoint((file, plain)):
                    continue
                if reason := self._why_not(file):
                    self._leave(file, reason)
                    continue
            self._copy(file, self._output / file.relative_to(self._folder))

    def _why_not(self, file: Path) -> str | None:
        name = file.name.lower()
        if file in self._sources:
            return "it failed"
        if name.endswith(".onnx") or OUTPUT_SUFFIX in name:
            return "not in this batch"
        if ".onnx_data" in name or (".onnx." in name and name.endswith(".data")):
            return "weights that no model reads"
        return why_needless(file)

    def _walk(self, folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
        above = (*above, os.path.realpath(folder))
        for path in self._entries(folder):
            if path.name == cache.FOLDER or os.path.realpath(path) == os.path.realpath(self._home):
                continue
            if not os.path.isdir(path):
                if path.name.startswith("."):
                    self._leave(path, HIDDEN)
                elif path.name.endswith(OUTPUT_SUFFIX) or not is_ours(Found(path, self._folder), self._home):
                    yield path
            elif reason := why_needless(path):
                self._leave(path, reason)
            elif not self._is_inside(path):
                self._miss(path, _OUTSIDE)
            elif os.path.realpath(path) not in above:
                yield from self._walk(path, above)

    def _entries(self, folder: Path) -> list[Path]:
        try:
            return sorted(folder.iterdir())
        except OSError as error:
            self.report["errors"].append(f"{folder}: cannot be read: {error.strerror}.")
            return []

    def _is_inside(self, path: Path) -> bool:
        """Besides the named folder, a link may lead to the blobs of the hub cache that this lies in."""
        from onnxfold.io.read.weight_files import blob_folders

        target, holder = Path(os.path.realpath(path)), Path(os.path.realpath(path.parent))
        blobs = blob_folders(holder) if holder.is_relative_to(self._bounds) and not path.is_dir() else []
        return any(
            target.is_relative_to(allowed)
            and not any(part.startswith(".") for part in target.relative_to(allowed).parts)
            for allowed in (self._bounds, *blobs)
        )

    def _copy(self, file: Path, to: Path) -> None:
        if not self._is_inside(file):
            return self._miss(file, _OUTSIDE)
        if not os.path.isfile(file):
            return self._miss(file, "a broken link, or no plain file")
        try:
            changed = self._adjusted(file) if file.name == "config.json" else None
            digest = hashlib.sha256(changed).hexdigest() if changed else take_fingerprint(file).digest
            present = take_fingerprint(to).digest if os.path.isfile(to) else None
            if present != digest:
                is_our_copy = present and not to.is_symlink() and present == cache.copied(self._home, to)
                if os.path.lexists(to) and not is_our_copy:
                    return self._miss(file, f"{to} differs and is kept. Remove it to get a copy")
                _write(file, changed, to)
                cache.record_copy(self._home, to, digest)
        except OSError as error:
            self.report["errors"].append(f"{file}: cannot be copied to {to}: {error.strerror or error}.")
        else:
            self.report["copied"].append(self._name(file))
        return None

    def _adjusted(self, file: Path) -> bytes | None:
        from onnxfold.io.write.neighbours import weights_of

        config, counts = read_config(file), {}
        if not isinstance(config, dict) or "transformers.js_config" not in config:
            return None
        for model in self._members:
            if model.source.is_relative_to(file.parent):
                weights = weights_of(model.output) or []
                counts[model.output.name] = len(weights)
                if weights and weights[0].name != f"{model.output.name}_data":
                    del counts[model.output.name]
                    self._warn(f"in a browser, transformers.js will not look for {weights[0]}.")
                elif weights and weights[0].stat().st_size > _BROWSER_BYTES:
                    self._warn(f"{weights[0]} is one file of over 2 GB, which a browser may not load.")
        return with_weight_counts(config, counts)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()

    def _leave(self, path: Path, reason: str) -> None:
        self.report["left_out"][self._name(path) + "/" * os.path.isdir(path)] = reason

    def _miss(self, path: Path, reason: str) -> None:
        """Leave out what the client may well need."""
        self._leave(path, reason)
        self._warn(f"{self._name(path)} is left out: {reason}.")

    def _warn(self, message: str) -> None:
        self.report["warnings"].append(f"{self._folder}: {message}")


def _write(source: Path, content: bytes | None, to: Path) -> None:
    """Whole or not at all, and with the source's permissions."""
    to.parent.mkdir(parents=True, exist_ok=True)
    staged = to.with_name(f".onnxfold-{os.urandom(8).hex()}.tmp")
    try:
        staged.touch(0o600)
        if content is None:
            shutil.copyfile(source, staged)
        else:
            staged.write_bytes(content)
        shutil.copymode(source, staged)
        os.replace(staged, to)
    finally:
        with suppress(OSError):
            staged.unlink()
