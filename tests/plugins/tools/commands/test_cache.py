import json

from typer.testing import CliRunner

from tenonrt_tools.cli import app


def test_cache_shows_and_clears_only_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TENONRT_CACHE_DIR", str(tmp_path))
    directory = tmp_path / "plans"
    directory.mkdir()
    (directory / ("a" * 64)).write_bytes(bytes(1 << 20))
    (directory / "notes.txt").touch()
    output = CliRunner().invoke(app, ["cache"]).output
    assert "code: 0 entries" in output
    assert f"plans: 1 entries, 1.0 of 16,384 MiB, in {directory}" in output
    report = json.loads(CliRunner().invoke(app, ["cache", "--clear", "--json"]).output)
    assert report["plans"]["bytes"] == 0
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]
