import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    """Reduces the chunk sizes, so that a few thousand rows span many chunks."""
    for module in ("sources", "csv_source", "batch_size"):
        monkeypatch.setattr(f"tenonrt_tools.batch.{module}.READ_BYTES", 1 << 12)
    for module in ("sinks", "batch_size"):
        monkeypatch.setattr(f"tenonrt_tools.batch.{module}.CHUNK_BYTES", 1 << 13)
