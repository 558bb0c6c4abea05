import pytest

from tests.commands import save, small_model


@pytest.fixture(autouse=True)
def _in_folder_with_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    save(small_model(), "m.onnx")
