"""Installs distributions with pip, each into its own directory and with no network."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tenonrt._plugins import registry

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = DOCS / "examples"


def run_python(*arguments, sites=(), cwd=None):
    """Returns the output of a new interpreter that has the directories `sites` on its path."""
    path = os.pathsep.join(filter(None, [*map(str, sites), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    process = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def pip_install(project, site):
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    run_python("-m", "pip", "install", *offline, "--target", site, project)
    return site


def run_tests(directory, *sites, options=()):
    """Runs a project's own tests against what is installed. It fails if there are none."""
    settings = ["--rootdir", directory, "--config-file", os.devnull, "-p", "no:cacheprovider"]
    return run_python("-P", "-m", "pytest", "-q", *settings, *options, ".", sites=sites, cwd=directory)


@contextmanager
def activate_site(site):
    """Makes the plugins in `site` visible to this process during the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        registry.get_registry.cache_clear()
        try:
            yield site
        finally:
            registry.get_registry.cache_clear()
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{site}{os.sep}"):
                    del sys.modules[name]
