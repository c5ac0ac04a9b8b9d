"""Run a function of a model's body once for each draw of a fit, in batches.

Draws are held as `Arrays`: by site, with chains and draws together on one first axis, along which they are numbered.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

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
from ppl._utils.arrays import Tensor
from ppl._utils.errors import ModelError
from ppl._utils.memory import require_memory

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

_BATCH_NUMBERS = 2**21  # what the largest array of a batch may hold: 16 MB, of which a program has several at once
_MAX_BATCH = 1000  # a chain of the default length; a call costs next to nothing for each draw by then

Arrays: TypeAlias = dict[str, np.ndarray]
Seed: TypeAlias = int | Sequence[int]  # the user's seed, or that and the number of a stream
ForOneDraw: TypeAlias = Callable[[Mapping[str, Array], Array], Mapping[str, Tensor]]  # of its values and its random key


def sites_of(model: Model, layout: Layout, handler: Handler) -> dict[str, Site]:
    """Run a model's body under a handler and return its sites, after checking that the run matches its layout."""
    run = model._interpret(handler, eager=not layout.is_traceable)
    layout.check_same_run(run)
    return run.sites


def tables_of(
    plan: EliminationPlan, layout: Layout, run: Callable[[dict[str, Array]], dict[str, Site]]
) -> dict[str, Array]:
    """The log density terms that read the discrete sites of a plan, at each state of those sites.

    `run` gives the model's sites at some values of the discrete ones.
    """

    def terms_at(discrete: dict[str, Array]) -> tuple[tuple[()], dict[str, Array]]:
        sites = run(discrete)
        return (), {name: sites[name].terms() for name in plan.scopes}

    _, tables = tabulate(plan, layout.sites, terms_at)
    return tables


def draw_key(seed: Seed, number: Array | int) -> Array:
    """A random key that depends on the seed and on the draw's number alone."""
    words = np.random.SeedSequence(seed).generate_state(2)
    return random.fold_in(random.wrap_key_data(jnp.asarray(words), impl="threefry2x32"), number)


def some_draws(values: Arrays, count: int, wanted: int) -> list[Arrays]:
    """A few single draws, evenly spread over all `count`."""
    numbers = np.linspace(0, count - 1, wanted).astype(int)
    return [{name: array[number] for name, array in values.items()} for number in numbers]


def batch_numbers(count: int, size: int) -> list[np.ndarray]:
    """The numbers of the draws in each batch. The last batch may be short."""
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]


def padded_draws(values: Arrays, numbers: np.ndarray, size: int, repeats: int = 1) -> tuple[Arrays, np.ndarray]:
    """The draws for these run numbers, and the numbers, both repeated up to the `size` that a compiled program takes.

    Each draw serves `repeats` runs in a row, so run number n gets draw n // repeats.
    """
    numbers = np.resize(numbers, size).astype(np.uint32)
    return {name: array[numbers // repeats] for name, array in values.items()}, numbers


def in_batches(
    one: ForOneDraw, values: Arrays, count: int, layout: Layout, seed: Seed = 0, cells: int = 1, repeats: int = 1
) -> Iterator[Arrays]:
    """The results of a function at all `count` draws, in batches that are small enough to bound the working memory.

    `cells` is the size of the largest array that `one` makes besides the model's own. Each draw comes `repeats` times
    in a row, with another random key each time.
    """

    def numbered(values: Mapping[str, Array], number: Array) -> Mapping[str, Tensor]:
        return one(values, draw_key(seed, number))

    def in_python(values: Mapping[str, Array], numbers: Array) -> dict[str, Array]:
        """A batch of one draw, for a body that cannot be traced."""
        found = numbered({name: array[0] for name, array in values.items()}, jnp.asarray(numbers[0]))
        return {name: jnp.asarray(value)[None] for name, value in found.items()}

    count *= repeats
    size = 1
    program: Callable[..., Mapping[str, Array]] = in_python
    if layout.is_traceable:
        largest = max(layout.graph.largest(), layout.largest_table, cells)
        size = int(np.clip(_BATCH_NUMBERS // largest, 1, min(count, _MAX_BATCH)))
        program = staged(vectorised(numbered), *padded_draws(values, np.arange(1), size))
    for numbers in batch_numbers(count, size):
        traces = library_code() if layout.is_traceable else fresh_traces()
        with traces, running_model():
            padded = program(*padded_draws(values, numbers, size, repeats))
            batch = {name: np.asarray(array)[: len(numbers)] for name, array in padded.items()}
        yield batch


def for_each_draw(
    one: ForOneDraw, values: Arrays, count: int, layout: Layout, names: Collection[str], seed: Seed = 0, cells: int = 1
) -> Arrays:
    """The results of `in_batches` that have these names, joined along the draws.

    The call is refused beforehand if results of the sizes of the sites so named would not fit in memory.
    """
    size = 8 * count * sum(math.prod(layout.sites[name].shape) for name in names)
    remedy = "use fewer draws or variables, as with draws= and keep=, or fewer rows at a time"
    require_memory(size, "the result", remedy)
    results: Arrays = {}
    start = 0
    for batch in in_batches(one, values, count, layout, seed, cells):
        for name, array in batch.items():
            if name not in results:
                results[name] = np.empty((count, *array.shape[1:]), array.dtype)
            results[name][start : start + len(array)] = array
        start += len(array)
    return {name: results[name] for name in names}


def count_draws(posterior: "Dataset | DataArray") -> int:
    """The number of draws in all the chains together. A posterior that has none is refused."""
    count = math.prod(posterior.sizes.get(dim, 0) for dim in SAMPLE)
    if not count:
        raise ModelError("the fit has no draws, or lacks a chain or draw dimension; select with a list: chain=[0]")
    return count


def by_chain(arrays: Arrays, posterior: "Dataset") -> Arrays:
    """Arrays with their first axis split into the posterior's chains and draws."""
    shape = [posterior.sizes[dim] for dim in SAMPLE]
    return {name: array.reshape(*shape, *array.shape[1:]) for name, array in arrays.items()}


def like(result: "Dataset", posterior: "Dataset") -> "Dataset":
    """A result with the posterior's labels for its chains and draws."""
    return result.assign_coords({dim: posterior[dim].values for dim in SAMPLE})
