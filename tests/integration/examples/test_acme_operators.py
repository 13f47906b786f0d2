import numpy as np
import pytest

import tenonrt
from tests.benchmarks.custom_operator import NAME, build_models
from tests.support.compiler import generate_floats, list_scheduled_kernels
from tests.support.plugin_installation import EXAMPLES, activate_site, run_tests


def test_its_own_tests(example):
    run_tests(EXAMPLES / NAME, example(NAME))


def test_the_guide(guide):
    guide("writing-operators.md", NAME)


def test_once_installed_it_is_the_one_kernel_that_its_formula_is(example):
    custom, standard = build_models(32, 48)
    feeds = {"x": generate_floats(9, 32)}
    with pytest.raises(tenonrt.NotImplemented, match="SmoothGate"):
        tenonrt.InferenceSession(custom)
    with activate_site(example(NAME)):
        ((generator, _),) = list_scheduled_kernels(standard, feeds)
        assert list_scheduled_kernels(custom, feeds) == [(generator, {"MatMul", "SmoothGate"})]
        custom_steps, standard_steps = (
            tenonrt.InferenceSession(model).run(None, feeds)[0] for model in (custom, standard)
        )
    np.testing.assert_allclose(custom_steps, standard_steps, rtol=1e-5, atol=1e-6)
