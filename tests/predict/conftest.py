import pytest

from tests.predict.scripted import Scripted


@pytest.fixture(autouse=True)
def fresh_script(monkeypatch):
    monkeypatch.setattr(Scripted, "asked", [])
    monkeypatch.setattr(Scripted, "replies_left", -1)
