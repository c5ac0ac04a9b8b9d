"""Models that are slow at some positions."""

import re
import signal
import threading

import jax
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl.inference._runtime import runner
from tests.helpers import sample, start_python


@pytest.mark.slow
def test_an_adaptive_solver_is_spared_wild_positions():
    times, largest = np.linspace(0, 10, 6), []

    @ppl.model
    def decay():
        rate = ppl.param("rate", dist.LogNormal(0, 1))
        jax.debug.callback(lambda k: largest.append(float(k)), rate)
        level = odeint(lambda u, t, k: -k * u, 5.0, times, rate, rtol=1e-6, atol=1e-6, mxstep=300)
        ppl.observe("y", dist.Normal(level, 0.05), 5 * np.exp(-0.4 * times))

    assert_allclose(sample(decay(), draws=50, warmup=60, chains=2).posterior["rate"].mean(), 0.4, atol=0.01)
    assert np.max(largest) < 1e4


STALLING = """
import jax, ppl
from ppl.inference._runtime import runner
runner._STALL_SECONDS = 0.5

def crawl(x):  # for ever, beyond 2.5
    endless = jax.lax.while_loop(lambda n: (n < 1) | (x[0] > 2.5), lambda n: n + 1.0, 0.0)
    return -0.5 * x @ x + 1e-300 * endless

try:
    ppl.sample(ppl.LogDensity(crawl, 1), init={"x": [0.0]}, warmup=1000, seed=1, progress=False)
except KeyboardInterrupt:
    print("back")
"""


@pytest.mark.slow
def test_a_stall_is_reported_and_ctrl_c_gives_control_back():
    with start_python(STALLING) as process:
        try:
            assert re.search("stalled.*adaptive ODE solver", process.stderr.readline())
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30)[0].strip() == "back"
        finally:
            process.kill()


def test_a_stall_is_reported_while_a_model_waits_in_python(monkeypatch):
    reported, blocks = threading.Event(), []

    def patience(self, length):
        blocks.append(length)
        return 0.01

    def crawl(x):
        assert not blocks or reported.wait(10)
        return -0.5 * x @ x

    monkeypatch.setattr(runner.Runner, "_patience", patience)
    monkeypatch.setattr(runner, "warn", lambda message: "stalled" in message and reported.set())
    sample(ppl.LogDensity(crawl, 1), ppl.NUTS(ad=ppl.ad.Reverse(compiled=False)), warmup=0, draws=1, chains=1)
    assert reported.is_set()
