"""Sizes that cannot work are refused quickly."""

import numpy as np
import pytest

import ppl
from ppl._utils import memory
from tests.helpers import UNIT, run_python

KERNEL, MANY = ppl.gp.ExpQuad(1, 1), np.arange(100_000.0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: KERNEL(MANY), "a matrix of 100,000 by 100,000"),
        (lambda: ppl.gp.latent("f", KERNEL, MANY, basis=20_000), "a basis of 100,000 by 20,000"),
        (lambda: ppl.gp.latent("f", KERNEL * ppl.gp.Periodic(1, 1, 1), MANY[:9], basis=200), "80,200 functions"),
        (lambda: ppl.factor("f", ((ppl.param("b", UNIT) * MANY[:, None] - MANY) ** 2).sum()), r"shape \(n, 1\)"),
    ],
)
def test_sizes_that_cannot_work_are_refused(body, message, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 2**33)
    with pytest.raises(ppl.ModelError, match=message):
        ppl.sample(ppl.model(body)())


def test_a_cap_on_the_address_space_counts_as_memory():
    code = """
        import psutil, resource
        from ppl._utils.memory import free_memory
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
        print(free_memory())
    """
    assert int(run_python(code)) <= 2**28
