"""docs/api.md documents every public name, with its actual signature."""

import inspect
import re

import pytest

import tenonrt
from tests.support.plugin_installation import DOCS

PAGE = (DOCS / "api.md").read_text()
CODE_SPANS = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", PAGE, flags=re.DOTALL))
DOCUMENTED_NAMES = {span.partition("(")[0] for span in CODE_SPANS}
INTERNAL_MEMBERS = set(
    """of get_config_entry config_entries stop_word build_operator_set shares_weights sizes_by_name
    sizes_by_denotation initializers external_initializers memory resolve_defaults value
    data_files has_libraries active_adapters run_uncached""".split()
)


def list_public_members(public_object):
    if not inspect.isclass(public_object) or issubclass(public_object, Exception):
        return set()
    names = {*dir(public_object), *getattr(public_object, "__dataclass_fields__", ())} - {*dir(int), *dir(list)}
    return {name for name in names if not name.startswith("_")}


@pytest.mark.parametrize("name", tenonrt.__all__)
def test_each_public_name_is_documented_with_its_members(name):
    assert {name, *list_public_members(getattr(tenonrt, name))} - INTERNAL_MEMBERS - DOCUMENTED_NAMES == set()


def test_each_documented_signature_matches_the_code():
    owners = tenonrt, tenonrt.InferenceSession, tenonrt.SessionOptions, tenonrt.RunOptions
    matches = [re.fullmatch(r"(\w+)\((.*)\)", span, re.DOTALL) for span in CODE_SPANS]
    calls = [match.groups() for match in matches if match]
    for name, parameters in calls:
        if name not in ("callback", "tensor"):
            (function,) = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
            expected = [
                parameter
                for parameter in inspect.signature(function).parameters
                if parameter not in ("self", "ignored")
            ]
            assert re.findall(r"\w+", parameters) == expected, name
    assert len(calls) > 40


def test_each_config_entry_and_environment_variable_is_documented():
    directories = [DOCS.parent / name for name in ("core", "providers")]
    source = "".join(path.read_text() for directory in directories for path in directory.rglob("*.py"))
    keys_read = set(re.findall(r'(?:\.get_config_entry|config_entries\.get|environ\.get)\("([\w.]+)"', source))
    entries = re.findall(r"`([^`]+)`", (DOCS / "config-entries.md").read_text())
    assert len(keys_read) > 10 and keys_read - DOCUMENTED_NAMES - set(entries) == set()
