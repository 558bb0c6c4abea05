import pytest

from onnxfold.compat import like_onnxsim, pass_names, simplify
from onnxfold.pipeline.selection import all_passes
from scripts.shim_probes import PROBES, probe, shows


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    optimize = like_onnxsim.optimize
    monkeypatch.setattr(
        like_onnxsim, "optimize", lambda *given, **named: optimize(*given, **named | {"verify": False})
    )


@pytest.mark.parametrize("name", PROBES)
def test_a_skipped_pass_leaves_its_pattern(name):
    assert shows(name, simplify(probe(name), skipped_optimizers=[name])[0])


def test_the_probes_can_fail():
    """We never rewrite a few patterns. The others must go when nothing is skipped."""
    staying = {name for name in PROBES if shows(name, simplify(probe(name))[0])}
    assert len(staying) <= len(PROBES) // 8, staying


def test_each_name_of_theirs_stands_for_passes_of_ours():
    named = {name for names in pass_names._DISABLES.values() for name in names.split()}
    assert named | pass_names._CLEANING <= {definition.name for definition in all_passes()}
