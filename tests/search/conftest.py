import pytest

from notes.models import SearchBlock
from notes.search import indexer


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(SearchBlock, "SIZE", 8)
    for name, value in {"NOTES": 3, "EVENTS": 7}.items():
        monkeypatch.setattr(indexer, name, value)
