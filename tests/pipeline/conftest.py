import pytest

from onnxfold.passes import load_lowerings
from onnxfold.rewrite import registry


@pytest.fixture(autouse=True)
def _forget_user_rules(monkeypatch):
    monkeypatch.setattr(registry, "_USER_PASSES", set())
    load_lowerings()
    builtin = dict(registry.PASSES)
    yield
    registry.PASSES.clear()
    registry.PASSES.update(builtin)
