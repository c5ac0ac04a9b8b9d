import gc
import os
from collections import Counter
from pathlib import Path

import pytest

# Compiled programs are shared between workers and runs, but kept out of the user's own cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ["MPLBACKEND"] = "Agg"

import jax
from hypothesis import settings

import ppl
from ppl._rewrites.likelihood import in_blocks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases_so_far = Counter()
    for item in items:
        if item.get_closest_marker("long"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("sweep"):
            if cases_so_far[item.function] % 3:
                item.add_marker(pytest.mark.slow)
            cases_so_far[item.function] += 1


def pytest_collection_finish():
    """Tracing makes so many objects that Python's default collections take a twentieth of the run."""
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def default_gradient_settings():
    yield
    ppl.ad.set_backend("auto")
    ppl.ad.set_chunk_size(40)
    ppl.ad.set_safe(False)


@pytest.fixture
def small_cache(monkeypatch):
    """So that data of a test's size runs in blocks."""
    monkeypatch.setattr(in_blocks, "_CACHED_MATRIX", 2**15)


@pytest.fixture
def unoptimised():
    """For programs that run once, and so cost only what they take to compile."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
