import pytest

from onnxfold.passes import load_topics
from onnxfold.rewrite import registry


@pytest.fixture(autouse=True)
def _forget_user_rules(monkeypatch):
    monkeypatch.setattr(registry, "_USER_PASSES", set())
    load_topics()
    builtin = dict(registry.PASSES)
    yield
    registry.PASSES.clear()
    registry.PASSES.update(builtin)
