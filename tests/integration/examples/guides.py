"""Runs the code of a guide. A block's first line says what becomes of it.

| first line | meaning |
| --- | --- |
| `# docs/examples/...` | a quotation, which must stand word for word in that file |
| `# some/file.py` or `.toml` | a file of the reader's project; later blocks of that name are appended |
| anything else, in Python | the next part of one script |

The project is installed if it has a `pyproject.toml`. Then the script runs in its folder, and then its `test_*.py`.
"""

import re
import textwrap

from tests.support.plugin_installation import DOCS, pip_install, run_python, run_tests

_BLOCK = re.compile(r"^```(python|toml)\n(?:# (\S+\.(?:py|toml))\n)?(.*?)^```$", re.MULTILINE | re.DOTALL)


def run_guide(page, directory, *sites):
    """Gives what the script printed. `sites` hold the examples that the guide takes to be installed."""
    project = directory / "project"
    script = []
    project.mkdir()
    for language, name, code in _BLOCK.findall(page.read_text()):
        if name.startswith("docs/"):
            _check_quotation(name, code)
        elif name:
            _append(project / name, code)
        elif language == "python":
            script.append(code)
    assert script, f"{page.name} has no script"
    if (project / "pyproject.toml").exists():
        sites = (pip_install(project, directory / "site"), *sites)
    (directory / "script.py").write_text("\n".join(script))
    printed = run_python(directory / "script.py", sites=sites, cwd=project)
    if any(project.rglob("test_*.py")):
        run_tests(project, *sites)
    return printed


def _check_quotation(name, code):
    source = (DOCS.parent / name).read_text()
    assert any(textwrap.indent(code.strip("\n"), " " * depth) in source for depth in (0, 4, 8)), f"{name} lacks\n{code}"


def _append(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(code)
