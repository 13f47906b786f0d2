"""Renders a `Report` as one self-contained HTML page."""

import base64
import hashlib
import json
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from string import Template

from tenonrt.plugin import replacing
from tenonrt_tools.commands.explain.layout import compute_layout
from tenonrt_tools.commands.explain.report import Report


def write_html_report(report: Report, path: Path) -> None:
    """Names are embedded only as JSON, which the script inserts as text. The CSP blocks every other script."""
    layouts = {
        "optimized": compute_layout(report.nodes, include_removed=False),
        "original": compute_layout(report.nodes, include_removed=True),
    }
    data = json.dumps(asdict(report) | {"layouts": layouts}, separators=(",", ":"), default=asdict)
    script = _read_asset("graph.js") + _read_asset("page.js")
    style = _read_asset("page.css")
    page = Template(_read_asset("page.html")).substitute(
        policy=f"default-src 'none'; script-src '{_compute_csp_hash(script)}'; style-src '{_compute_csp_hash(style)}'",
        style=style,
        data=data.replace("<", "\\u003c"),
        script=script,
    )
    with replacing(path) as stream:
        stream.write(page.encode())


def _read_asset(name: str) -> str:
    return files("tenonrt_tools.commands.explain").joinpath(name).read_text(encoding="utf-8")


def _compute_csp_hash(text: str) -> str:
    digest = hashlib.sha256(text.encode()).digest()
    return f"sha256-{base64.b64encode(digest).decode()}"
