import numpy as np
import pytest

from tenonrt_testing import Sample, check_trials, tensor, trials_of, without_fallback


def gated(x, slope=1.5):
    return 6 * np.tanh(x / (1 + np.exp(-slope * x)) / 6)


GATES = [
    Sample("com.acme::SmoothGate", tensor(3, 5)).over("float32", "float64").gives(gated, because="its definition"),
    Sample("com.acme::SmoothGate", tensor(3, 5), tensor(5), slope=0.5).gives(
        lambda x, bias: gated(x + bias, 0.5), because="the bias is added first"
    ),
    Sample("com.acme::SmoothGate", tensor(3), slant=1.0).refused("no attribute 'slant'"),
]
WORDS = np.array(["123456789", ""], object)
TABLE = np.arange(20, dtype=np.float32).reshape(10, 2)
KNOWN = "the CRC-32 of those digits is 3421780262, and that of nothing is 0"
HASHES = [
    Sample("com.acme::HashBucket", WORDS, buckets=1000).gives(lambda x: np.int64([262, 0]), because=KNOWN),
    Sample("com.acme::HashEmbedding", WORDS, TABLE).gives(lambda x, table: table[[2, 0]], because=KNOWN),
]


@pytest.mark.parametrize("sample", GATES, ids=str)
@pytest.mark.parametrize("provider", ["ReferenceExecutionProvider", "CPUExecutionProvider"])
def test_the_gate_needs_no_fallback(provider, sample):
    check_trials(trials_of([sample]), provider, without_fallback())


@pytest.mark.parametrize("sample", HASHES, ids=str)
def test_hashes(sample):
    check_trials(trials_of([sample]), "CPUExecutionProvider")
