"""A fit of a model that has since been edited is refused on new rows, as it is on the fitted ones."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import ppl
from ppl import distributions as dist
from ppl._fit.plain_data import as_plain, from_plain
from ppl._graph.tracing import precision
from tests.helpers import UNIT, made_up_fit

pytestmark = pytest.mark.usefixtures("unoptimised")
SOURCE = """
def link(eta):
    return eta

def response(df):
    x = ppl.data("x", df["x"])
    mean = link(ppl.param("b", dist.Normal(0, 5)) * x + ppl.param("a", dist.Normal(0, 1), dims="g")[group])
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", mean), 0.1), df["y"] if "y" in df else None)
""".replace("    x = ppl", '    group = ppl.index("g", df["g"])\n    x = ppl')
COLUMNS = {"x": np.linspace(0.1, 2, 40), "g": list("pq") * 20, "y": np.linspace(1, 3, 40), "name": ["Ann Secret"] * 40}
NEW = {"x": [1.5], "g": ["q"], "name": ["Bo"]}


def defined(old="", new=""):
    assert old in SOURCE
    names = {"ppl": ppl, "dist": dist, "jnp": jnp, "np": np}
    exec(SOURCE.replace(old, new, 1), names)
    return ppl.model(names["response"])


@pytest.fixture(
    scope="module",
    params=[pd.DataFrame, *(pytest.param(each, marks=pytest.mark.slow) for each in (pl.DataFrame, dict))],
)
def held(request):
    return request.param


@pytest.fixture(scope="module")
def fit(held, tmp_path_factory):
    path = tmp_path_factory.mktemp("edits") / "fit.nc"
    ppl.save(made_up_fit(defined()(held(COLUMNS))), path)
    return ppl.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return eta", "return jnp.exp(eta)"),
        ('df["x"]', 'np.log(df["x"])'),
        ('df["x"]', 'np.minimum(df["x"], 1.99)'),
        ("0.1)", "0.2)"),
        ("Normal(0, 5)", "Normal(0, 4)"),
        ("    ppl.observe", '    ppl.factor("penalty", -mean.sum())\n    ppl.observe'),
    ],
)
def test_an_edit_of_the_density_is_refused(old, new, fit, held):
    with pytest.raises(ppl.ModelError, match=r"^predict: the fit is of another model: .* has been edited"):
        ppl.predict(defined(old, new)(held(NEW)), fit)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    mean =", "    # the dose\n    mean ="),
        (
            "    ppl.observe",
            '    ppl.deterministic("long", mean * np.array([len(each) for each in df["name"]]))\n    ppl.observe',
        ),
        ("response(df):", "response(table, unused=None):\n    df = table"),
    ],
)
def test_an_edit_that_leaves_the_density_alone_is_not(old, new, fit, held):
    found = ppl.predict(defined(old, new)(held(NEW)), fit).predictions["mean"]
    assert_allclose(found[..., 0], 1.5 * fit.posterior["b"] + fit.posterior["a"].sel(g="q"))


@pytest.mark.parametrize(
    ("fitted", "new"), [(dict, pd.DataFrame), (dict, pl.DataFrame), (pd.DataFrame, dict), (dict, dict)]
)
def test_another_kind_of_table_with_fewer_columns_is_no_edit_and_hides_none(fitted, new):
    known_noise = "0.1)", 'df["se"] if "se" in df else 1)'
    fit = made_up_fit(defined(*known_noise)(fitted(COLUMNS | {"se": np.linspace(1, 2, 40)})))
    rows = new({"name": ["Bo"]} | NEW)
    found = ppl.predict(defined(*known_noise)(rows), fit).predictions["mean"]
    assert_allclose(found[..., 0], 1.5 * fit.posterior["b"] + fit.posterior["a"].sel(g="q"))
    with pytest.raises(ppl.ModelError, match="has been edited"):
        ppl.predict(defined()(rows), fit)


@pytest.mark.slow
def test_another_precision_is_no_edit():
    process = ppl.model(lambda x: ppl.observe("y", dist.Normal(ppl.gp.latent("f", ppl.gp.ExpQuad(1, 2), x), 1), None))
    with precision(double=False):
        fit = made_up_fit(process(COLUMNS["x"][::4]))
    fit.posterior.attrs["dtype"] = "float32"
    found = ppl.predict(process(COLUMNS["x"][4:5]), fit).predictions["f"]
    assert_allclose(found[..., 0], fit.posterior["f.values"][..., 1])


def test_a_fit_keeps_no_column_that_the_body_does_not_read(fit):
    assert "Secret" not in fit.posterior.attrs["ppl_model"]


PEOPLE = pd.DataFrame(COLUMNS).assign(name=[f"Secret {number}" for number in range(40)])


def dropping(df):
    x = df.drop(columns=["name", "g", "y"]).to_numpy()[:, 0]
    ppl.observe("y", dist.Normal(ppl.deterministic("mean", ppl.param("b", UNIT) * x), 1), df["y"])


def bare(x, unused=None):
    mean = ppl.deterministic("mean", ppl.param("b", UNIT) * np.asarray(x))
    ppl.observe("y", dist.Normal(mean, 1), np.ones(len(x)))


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (dropping, lambda df: [df.astype({"name": "category"})]),
        (bare, lambda df: [df.set_index("name")["x"]]),
        (bare, lambda df: [df.set_index("name")["x"].to_xarray()]),
        (bare, lambda df: [df["x"], list(df["name"])]),
        (bare, lambda df: [df["x"], {"password": "Secret"}]),
    ],
    ids=["dropped", "index", "coordinate", "list", "setting"],
)
def test_a_fit_keeps_no_other_value_that_the_body_does_not_read(body, arguments):
    fit = made_up_fit(ppl.model(body)(*arguments(PEOPLE)))
    assert json.loads(fit.posterior.attrs["ppl_model"])["excerpt"]
    assert "Secret" not in fit.posterior.attrs["ppl_model"]
    found = ppl.predict(ppl.model(body)(*arguments(PEOPLE[-2:])), fit).predictions["mean"]
    assert_allclose(found[..., 1], 2 * fit.posterior["b"])


def test_a_site_that_is_added_may_read_what_was_left_out():
    def extended(df):
        dropping(df)
        ppl.deterministic("letters", ppl.data("count", df["name"].str.len() + df.index.str.len()) * 1.0)

    people = PEOPLE.set_axis(list(PEOPLE["name"]))
    fit = made_up_fit(ppl.model(dropping)(people))
    assert_allclose(ppl.predict(ppl.model(extended)(people[-2:]), fit).predictions["letters"], 18)


DAYS = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris", name="day")
FRAME = pd.DataFrame(
    {"n": pd.array([1, None, 3]), "t": ["a", None, "c"], "m": DAYS.tz_localize(None).to_period("M")}, DAYS
)


@pytest.mark.parametrize(
    "value",
    [
        FRAME,
        FRAME["n"],
        DAYS,
        pl.DataFrame({"x": [1.5, None], "t": ["a", None], "d": np.array(["2024-01-01", "NaT"], "M8[D]")}),
        xr.DataArray(np.eye(2), {"u": ["a", "b"]}, ("u", "v")),
        np.array([[1, 2]], "m8[h]"),
        [("a", 1), ("b", 2)],
    ],
    ids=lambda value: type(value).__name__,
)
def test_arguments_come_back_from_json_as_they_were(value):
    found = from_plain(json.loads(json.dumps(as_plain(value))))
    assert type(found) is type(value)
    assert found.equals(value) if hasattr(value, "equals") else np.array_equal(found, value)
