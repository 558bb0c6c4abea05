import pytest

from onnxfold.passes import load_topics
from onnxfold.rewrite import registry

load_topics()


@pytest.fixture(autouse=True)
def _forget_user_rules():
    yield
    while registry._USER_PASSES:
        registry.PASSES.pop(registry._USER_PASSES.pop())
