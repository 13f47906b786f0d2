from functools import cache

import pytest

from tests.integration.examples.guides import run_guide
from tests.support.plugin_installation import DOCS, EXAMPLES, pip_install


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """`example("name")` installs docs/examples/name once, and gives the folder for `activated` or `run_tests`."""
    return cache(lambda name: pip_install(EXAMPLES / name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def guide(example, tmp_path):
    """`guide("page.md", *examples)` runs the page's code with those examples installed, and gives what it printed."""
    return lambda page, *examples: run_guide(DOCS / page, tmp_path, *map(example, examples))
