"""The IR listings in docs/architecture.md are what `explain --dump-ir` writes."""

import re

import onnx
from typer.testing import CliRunner

from tenonrt_tools.cli import app
from tests.support.models import parse_model
from tests.support.plugin_installation import DOCS

MODEL = """dense (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    [matmul] p = MatMul(x, w)  [relu] y = Relu(p) }"""


def test_each_listing_is_in_the_dump(tmp_path):
    onnx.save(parse_model(MODEL), tmp_path / "dense.onnx")
    arguments = [str(tmp_path / "dense.onnx"), "--dump-ir", str(tmp_path / "ir"), "-p", "cpu,vector_unit=avx2"]
    assert CliRunner().invoke(app, ["explain", *arguments]).exit_code == 0
    stages = [path.read_text() for path in (tmp_path / "ir").rglob("*") if path.is_file()]
    listings = re.findall(r"^```text\n(.*?)\n```", (DOCS / "architecture.md").read_text(), re.MULTILINE | re.DOTALL)
    assert len(listings) == 5
    for listing in listings:
        pattern = ".*?".join(map(re.escape, listing.split("...")))
        assert any(re.match(f".*?{pattern.removeprefix('.*?')}", stage, re.DOTALL) for stage in stages), listing
