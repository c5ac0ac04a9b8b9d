"""A model as text, as a graph and as a pickle."""

import os
import pickle
import re

import jax.numpy as jnp
import numpy as np
import pytest

import ppl
from ppl import distributions as dist

ODD = 'a "b" \\N <i>&amp;'


@ppl.model
def chain(x, mediator, y):
    group, x = ppl.index("group", ["u", "v", "u"]), ppl.data("x", x, dims="row")
    spread = ppl.param("spread", dist.HalfNormal(jnp.sqrt(4.0)))
    level = ppl.param("level", dist.Normal(0, spread), dims="group")
    mean = ppl.deterministic("mean", level[group] * np.log(x), dims="row")
    seen = ppl.observe("mediator", dist.Normal(mean, 1), mediator, dims="row")
    ppl.observe("y", dist.Poisson(log_rate=ppl.param(ODD, dist.Normal(0, 2.5)) * seen), y, dims="row")


MODEL = chain([1, 2, 4], [0.1, 0.5, -1], [0, 1, 3])


def test_the_graph_has_an_edge_for_what_each_site_reads_directly():
    source = MODEL.graph().source
    names = dict(re.findall(r'(n\d+) \[label="(\w+)', source))
    edges = {(names[parent], names[child]) for parent, child in re.findall(r"(n\d+) -> (n\d+)", source)}
    assert edges == {
        ("spread", "level"),
        ("level", "mean"),
        ("x", "mean"),
        ("mean", "mediator"),
        ("mediator", "y"),
        ("a", "y"),
    }
    assert re.findall(r'cluster_\d+ {\s+label="([^"]*)"', source) == ["row (3)", "group (2)"]
    assert r'"a \"b\" \\N <i>&amp;amp;' in source


def test_the_printout_shows_constants_and_what_is_read():
    lines = str(MODEL).splitlines()
    assert re.search(r"spread .* HalfNormal\(scale=2\)$", lines[2])
    assert re.search(r"level .* Normal\(loc=0, scale=spread\) +reads spread$", lines[3])
    assert lines[4].endswith("reads x, level")
    assert "Dirichlet(alpha=[1, 2.5])" in str(ppl.model(lambda: ppl.param("p", dist.Dirichlet([1, 2.5])))())
    assert "<i>" not in MODEL._repr_html_()


@pytest.mark.skipif(os.name != "posix", reason="its stand-in for Graphviz is a shell script")
def test_a_notebook_gets_a_picture_or_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install Graphviz" in MODEL.graph()._repr_mimebundle_()["text/plain"]
    (tmp_path / "dot").write_text('#!/bin/sh\nread line\necho "<svg>$1 $line</svg>"')
    (tmp_path / "dot").chmod(0o755)
    assert MODEL.graph()._repr_mimebundle_() == {"image/svg+xml": "<svg>-Tsvg digraph {</svg>\n"}


def test_a_model_at_module_level_can_be_pickled():
    values = {"level": [0.1, 0.2], ODD: 0.3}
    conditioned = MODEL.condition({"spread": 2})
    assert pickle.loads(pickle.dumps(conditioned)).logp(values) == conditioned.logp(values)


def test_every_column_has_its_edge_however_many_there_are_and_however_they_are_read():
    @ppl.model
    def wide():
        columns = [ppl.data(f"x{n}", np.arange(3) * 0.7 + n) for n in range(14)]
        total = ppl.data("counts", [1, 2, 3]).sum() + ppl.data("ones", np.ones(3, int)) + ppl.data("dose", 2)
        ppl.data("unread", [0.5, 1.5])
        mean = ppl.param("b", dist.Normal(0, 1)) * sum(columns) * total
        ppl.observe("y", dist.Normal(mean, 1), [0.1, 0.5, -1], weights=ppl.data("weights", np.ones(3)))

    source = wide().graph().source
    names = dict(re.findall(r'(n\d+) \[label="(\w+)', source))
    edges = {(names[parent], names[child]) for parent, child in re.findall(r"(n\d+) -> (n\d+)", source)}
    assert edges == {(name, "y") for name in names.values() if name not in ("y", "unread")}


def test_control_characters_in_a_name_reach_neither_the_terminal_nor_a_picture():
    name, spelt = "a\x1b[2J\x07\x9b\u202e", r"a\x1b[2J\x07\x9b\u202e"

    @ppl.model
    def odd(y):
        ppl.dim(f"{name}s", [name, "b"])
        ppl.observe(f"{name}y", dist.Poisson(ppl.param(name, dist.Exponential(1), dims=f"{name}s")), y)

    with pytest.raises(ppl.ModelError) as refusal:
        odd([1, -1]).logp({name: [1, 1]})
    with pytest.warns(ppl.SamplingWarning) as warned:
        fit = ppl.sample(odd([1, np.nan]), draws=10, seed=1, progress=False)
    model, report = odd([1, 2]), ppl.diagnose(fit)
    picture = model.graph().source.replace("\\\\", "\\")
    said = [str(refusal.value), " ".join(str(each.message) for each in warned)]
    for text in (*said, picture, repr(model), model._repr_html_(), repr(report), report._repr_html_()):
        assert spelt in text
        assert text.replace("\n", "").isprintable()
