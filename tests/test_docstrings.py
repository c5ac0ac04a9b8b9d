"""Every public name says what it takes and gives, and its example runs.

Examples may use `ppl`, `dist`, `np`, `jax` and `jnp`, and `coin`, the model that `ppl.model`'s own example defines.
"""

import doctest
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist
from tests.helpers import MODULES


@ppl.model
def coin(tosses):
    ppl.observe("heads", dist.Bernoulli(ppl.param("p", dist.Beta(1, 1))), tosses)


NAMES = {"ppl": ppl, "dist": dist, "np": np, "jax": jax, "jnp": jnp, "coin": coin}
PUBLIC = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC = {name: value for name, value in PUBLIC.items() if callable(value)} | {"supports": dist.supports}
for owner in (ppl.Model, ppl.LogDensity, ppl.ad.Backend, dist.Distribution):
    members = vars(owner).items()
    PUBLIC |= {f"{owner.__name__}.{n}": m for n, m in members if n[0] != "_" and isinstance(m, property | type(coin))}


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_names_every_argument_and_its_example_runs(name, tmp_path, monkeypatch):
    value, text = PUBLIC[name], PUBLIC[name].__doc__
    is_called = callable(value) and name not in ("Model", "Backend") and not name.endswith(("Error", "Warning"))
    if is_called:
        signature = inspect.signature(value)
        described = re.findall(r"\w+", " ".join(re.findall(r"^ +([\w, ]+): ", text, re.MULTILINE)))
        assert set(signature.parameters) - {"self"} <= set(described)
        assert inspect.isclass(value) or signature.return_annotation is None or "Returns:" in text
        hints = [signature.return_annotation, *(each.annotation for each in signature.parameters.values())]
        take_any_pytree = "gradient", "project", "verify_gradient", "param", "LogDensity"
        assert Any not in hints or name in (*take_any_pytree, "model", "submodel")
    monkeypatch.chdir(tmp_path)
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, dict(NAMES), name, None, 0))
    assert results.attempted > 0 == results.failed
