"""Classifies the results of a process that did not crash."""

import re
import traceback
from pathlib import Path

import numpy as np

from tenonrt import errors
from tenonrt_testing.comparison import Tolerance, assert_matches

ACCEPTED = "accepted"
REFUSED = "refused"
STOPPED = "stopped"
_RANDOM = re.compile(rb"Random|Bernoulli|Multinomial|Dropout")
_TOO_LARGE = re.compile(r"not enough memory|2\*\*48 elements")
_WELL_CONDITIONED_LIMIT = 1e4


class Finding(Exception):
    pass


def call_or_catch(action):
    """Returns the result of `action`, or the tenonrt error that it raised. Any other exception is a finding."""
    try:
        return action()
    except errors.Error as error:
        return error
    except Finding:
        raise
    except Exception as error:
        index = traceback.extract_tb(error.__traceback__)[-1]
        raise Finding(f"{type(error).__name__} in {Path(index.filename).name}:{index.name}: {error}") from error


def classify_outcome(result):
    return REFUSED if isinstance(result, Exception) else ACCEPTED


def compare_results(compiled, reference, source, operands):
    """Both providers must fail, or agree. A tensor may be too large for only one, as they store different ones."""
    if any(_TOO_LARGE.search(str(result)) for result in (compiled, reference) if classify_outcome(result) == REFUSED):
        return REFUSED
    if classify_outcome(compiled) != classify_outcome(reference):
        if classify_outcome(compiled) == ACCEPTED and "is outside" in str(reference) and np.size(compiled[0]) == 0:
            return REFUSED  # Generated code checks an index where it uses it.
        provider_name, error = (
            ("the CPU provider", compiled) if classify_outcome(compiled) == REFUSED else ("the reference", reference)
        )
        raise Finding(f"only {provider_name} refuses: {type(error).__name__}: {error}")
    if classify_outcome(compiled) == ACCEPTED and not _RANDOM.search(source):
        for actual, expected in zip(compiled, reference, strict=True):
            try:
                assert_matches(actual, expected, _get_tolerance(expected))
            except MemoryError:  # The results fit under the cap, but comparing them does not.
                return STOPPED
            except AssertionError as error:
                if " differs in " not in str(error) or all(map(_is_well_conditioned, [*operands, expected])):
                    raise Finding(f"the providers disagree: {error}") from None
    return classify_outcome(compiled)


def _get_tolerance(expected):
    """Sums are ordered differently, and 16-bit floats are rounded less often, when they are compiled."""
    if not isinstance(expected, np.ndarray) or "float" not in expected.dtype.name:
        return None
    relative = 1e-3 if expected.itemsize > 2 else 2e-2
    return Tolerance(relative, relative * max(1, np.abs(expected.astype(np.float64)).max(initial=0)))


def _is_well_conditioned(x):
    """Where floats overflow or cancel, the order of the arithmetic decides the answer."""
    if isinstance(x, list):
        return all(map(_is_well_conditioned, x))
    if not isinstance(x, np.ndarray) or "float" not in x.dtype.name:
        return True
    sizes = np.abs(x.astype(np.float64)) if x.size < 1 << 24 else np.inf
    return bool(np.all((sizes == 0) | ((sizes > 1e-30) & (sizes < _WELL_CONDITIONED_LIMIT))))
