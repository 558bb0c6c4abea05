"""The manual's example of `--quantize`, on a real model from the Hugging Face Hub."""

import os
import re

import pytest

from onnxfold.passes.precision.quantize.writing import FORMS
from tests.commands import ROOT

PAGE = (ROOT / "docs" / "quantizing.md").read_text(encoding="utf-8")


def test_a_sentence_embedder_keeps_its_cosine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    download, rest = code.split("\n\n\ndef feed")
    names = {}
    try:
        exec(download, names)
    except (ImportError, OSError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs tokenizers and the Hub: {error}")
    exec(f"def feed{rest}", names)
    (output,) = names["report"]["accuracy"]["outputs"]
    assert names["report"]["status"] == "verified"
    assert 0 < output["error"] <= 0.03


def test_every_form_is_documented():
    assert all(f"| `{form}` |" in PAGE for form in FORMS)
