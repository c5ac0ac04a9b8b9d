"""Run a function of a model's body once for each draw, in batches."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, random

from ppl._fit.fit import SAMPLE
from ppl._graph.cache import staged
from ppl._graph.callbacks import running_model
from ppl._graph.epochs import fresh_traces, library_code
from ppl._graph.vectorising import vectorised
from ppl._language.elimination import EliminationPlan
from ppl._language.interpreter import Handler, Site
from ppl._language.layout import Layout
from ppl._model import Model
from ppl._rewrites.enumeration import tabulate
from ppl._utils.errors import ModelError
from ppl._utils.memory import require_memory

if TYPE_CHECKING:
    from xarray import Dataset

_BATCH_NUMBERS = 2**21  # what the largest array of a batch of draws may hold
_MAX_BATCH = 1000
Arrays = dict[str, np.ndarray]
ForOneDraw = Callable[[Mapping[str, Array], Array], dict[str, Any]]  # of its values and its random key


def sites_of(model: Model, layout: Layout, handler: Handler) -> dict[str, Site]:
    run = model._interpret(handler, eager=not layout.is_traceable)
    layout.check_same_run(run)
    return run.sites


def tables_of(
    plan: EliminationPlan, layout: Layout, run: Callable[[dict[str, Array]], dict[str, Site]]
) -> dict[str, Array]:
    """The terms that read a plan's sites, at each of their states. `run` gives the sites at some discrete values."""

    def given(discrete: dict[str, Array]) -> tuple[tuple[()], dict[str, Array]]:
        sites = run(discrete)
        return (), {name: sites[name].terms() for name in plan.scopes}

    return tabulate(plan, layout.sites, given)[1]


def draw_key(seed: Any, number: Array | int) -> Array:
    """A random key that depends on the seed and on the draw's number alone."""
    words = np.random.SeedSequence(seed).generate_state(2)
    return random.fold_in(random.wrap_key_data(jnp.asarray(words), impl="threefry2x32"), number)


def some_draws(values: Arrays, count: int, wanted: int) -> list[Arrays]:
    """Evenly spread over all `count`."""
    rows = np.linspace(0, count - 1, wanted).astype(int)
    return [{name: array[row] for name, array in values.items()} for row in rows]


def in_batches(
    one: ForOneDraw, values: Arrays, count: int, layout: Layout, seed: Any = 0, cells: int = 1, repeats: int = 1
) -> Iterator[Arrays]:
    """Small enough to bound the working memory.

    `cells` is the size of the largest array that `one` makes besides the model's own. Each draw comes `repeats` times
    in a row, with another random key each time.
    """
    count *= repeats
    largest = max(layout.graph.largest(), layout.largest_table, cells)
    batch = int(np.clip(_BATCH_NUMBERS // largest, 1, min(count, _MAX_BATCH))) if layout.is_traceable else 1

    def numbered(values: Mapping[str, Array], number: Array) -> dict[str, Any]:
        return one(values, draw_key(seed, number))

    def inputs(start: int) -> tuple[Arrays, np.ndarray]:
        rows = np.minimum(np.arange(start, start + batch), count - 1).astype(np.uint32)  # the last batch is padded
        return {name: array[rows // repeats] for name, array in values.items()}, rows

    def in_python(values: Arrays, rows: np.ndarray) -> dict[str, Any]:
        found = numbered({name: array[0] for name, array in values.items()}, jnp.asarray(rows[0]))
        return {name: jnp.asarray(value)[None] for name, value in found.items()}

    program = staged(vectorised(numbered), *inputs(0)) if layout.is_traceable else in_python
    for start in range(0, count, batch):
        with library_code() if layout.is_traceable else fresh_traces(), running_model():
            found = {name: np.asarray(array) for name, array in program(*inputs(start)).items()}
        yield {name: array[: count - start] for name, array in found.items()}


def for_each_draw(
    one: ForOneDraw, values: Arrays, count: int, layout: Layout, names: Collection[str], seed: Any = 0, cells: int = 1
) -> Arrays:
    """The results under the names of these sites."""
    size = 8 * count * sum(math.prod(layout.sites[name].shape) for name in names)
    require_memory(
        size, "the result", "use fewer draws or variables, as with draws= and keep=, or fewer rows at a time"
    )
    results, start = Arrays(), 0
    for batch in in_batches(one, values, count, layout, seed, cells):
        for name, array in batch.items():
            if name not in results:
                results[name] = np.empty((count, *array.shape[1:]), array.dtype)
            results[name][start : start + len(array)] = array
        start += len(array)
    return {name: results[name] for name in names}


def count_draws(posterior: "Dataset") -> int:
    if not (count := math.prod(posterior.sizes.get(dim, 0) for dim in SAMPLE)):
        raise ModelError("the fit has no draws, or lacks a chain or draw dimension; select with a list: chain=[0]")
    return count


def by_chain(arrays: Arrays, posterior: "Dataset") -> Arrays:
    return {name: a.reshape(*(posterior.sizes[dim] for dim in SAMPLE), *a.shape[1:]) for name, a in arrays.items()}


def like(result: "Dataset", posterior: "Dataset") -> "Dataset":
    return result.assign_coords({dim: posterior[dim].values for dim in SAMPLE})
