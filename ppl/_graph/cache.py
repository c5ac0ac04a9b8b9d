"""Keep compiled programs, in memory and on disk, under keys made from what they compute."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from ppl._graph import internals
from ppl._graph.recent import traced
from ppl._graph.tracing import lift
from ppl._utils.arrays import PyTree
from ppl._utils.warnings import warnings_ignored, warnings_raised

# By setting, JAX's default and ours. Ours limit the folder to 512 MiB, and keep every program that is slower to
# compile than to load.
_DISK_SETTINGS = {
    "jax_compilation_cache_max_size": (-1, 2**29),
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.05),
}


def lower(name: str, function: Callable[..., PyTree], examples: PyTree, **options: Any) -> Callable[..., Any]:
    """Trace and lower a function at these example arguments now, with these options of `jax.jit`.

    The function that is returned compiles it, given XLA's settings, and does not hold the GIL while it does.

    Compiling also repairs the disk cache, since JAX only warns of an entry that it cannot read, and never replaces it.
    On that warning, the program's entries are found by `name` and deleted, and it is compiled again.
    """

    def named(*arguments: PyTree) -> PyTree:
        return function(*arguments)

    named.__name__ = f"ppl_{name}"
    lowered = jax.jit(named, **options).lower(*examples)

    def compile_with(settings: dict[str, str | bool] | None = None) -> jax.stages.Compiled:
        for _ in range(2):  # the second time without the damaged entries
            try:
                with warnings_raised(internals.UNREADABLE_ENTRY):
                    return lowered.compile(settings)
            except UserWarning as warning:
                if not str(warning).startswith(internals.UNREADABLE_ENTRY):
                    raise
            internals.remove_cache_entries(named.__name__)
        with warnings_ignored():  # the cache cannot be mended from here
            return lowered.compile(settings)

    return compile_with


def staged(function: Callable[..., PyTree], *examples: PyTree, runs_once: bool = False) -> Callable[..., PyTree]:
    """Like `jax.jit`, but traced now and afresh, and compiled only if that trace is a new one.

    The function's data becomes arguments of the program, so other data of the same shapes shares it. With
    `runs_once`, it is compiled quickly and without optimising.
    """
    settings = {"xla_backend_optimization_level": 0} if runs_once else None
    graph, data = lift(function, *examples)
    data = jax.device_put(data)
    # Containers can compare equal and still differ, so only their leaves pass through a shared program.
    variables, structure = jax.tree.flatten(graph.outputs)
    flat = replace(graph, outputs=variables)
    graph_key = flat.key

    def run(*arguments: PyTree) -> PyTree:
        leaves = jax.tree.leaves((data, arguments))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jax.tree.unflatten(structure, flat(leaves))
        shardings = tuple(leaf.sharding if getattr(leaf, "committed", False) else None for leaf in leaves)
        key = graph_key, runs_once, shardings, jax.config.jax_default_device
        program = traced.get(key, lambda: lower("staged", flat, leaves)(settings))
        return jax.tree.unflatten(structure, program(*leaves))

    return run


@cache
def use_disk_cache() -> None:
    """Point JAX's persistent cache at a per-user folder, unless the user has set it up or turned it off."""
    settings = jax.config.values
    if os.environ.get("PPL_CACHE") == "0" or settings["jax_compilation_cache_dir"] is not None:
        return
    if not settings["jax_enable_compilation_cache"]:
        return
    jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("ppl-hmc"))
    for name, (default, ours) in _DISK_SETTINGS.items():
        if settings[name] == default and name.upper() not in os.environ:
            jax.config.update(name, ours)
    compilation_cache.reset_cache()  # JAX decides at its first compilation whether there is a cache
