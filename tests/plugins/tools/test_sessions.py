import pytest

from tenonrt_tools import sessions


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cpu", "CPUExecutionProvider"),
        ("CPUExecutionProvider", "CPUExecutionProvider"),
        ("acme-npu", "AcmeNpuExecutionProvider"),
        ("Acme.NPU", "AcmeNpuExecutionProvider"),
        ("a_b", "A_BExecutionProvider"),
        ("ab", "ABExecutionProvider"),
        ("acme", None),
        ("", None),
    ],
)
def test_provider_lookup_prefers_an_exact_name_and_otherwise_ignores_punctuation(name, expected, monkeypatch):
    providers = [f"{prefix}ExecutionProvider" for prefix in ("CPU", "AcmeNpu", "A_B", "AB")]
    monkeypatch.setattr(sessions, "get_all_providers", lambda: providers)
    assert sessions.find_provider(name) == expected
