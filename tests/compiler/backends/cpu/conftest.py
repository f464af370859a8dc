import pytest


@pytest.fixture(autouse=True)
def _fusion_on(monkeypatch):
    monkeypatch.setenv("POPTORCH_FUSION", "always")
