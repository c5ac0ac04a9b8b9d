"""Compile programs in the background, each once, with the options of XLA that suit their device."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jax.sharding import Sharding

from ppl._graph.cache import lower
from ppl._graph.recent import Recent
from ppl._utils.arrays import PyTree
from ppl.inference._placement import Placement

Program = Callable[..., PyTree]
Options = dict[str, str | int]

_compiled: Recent[Future[Program]] = Recent(48)  # a fit has three or four
# Lowering holds the GIL and compiling does not, so each program compiles while the next is lowered.
_pool = ThreadPoolExecutor(3, "ppl-compile")


def compiler_options(platform: str, one_thread: bool = False) -> Options:
    """XLA's options. With `one_thread` it splits no kernel over threads, as suits chains that fill the cores."""
    if platform == "gpu":
        # Loops run as CUDA graphs, with no word from the host, and no kernel is chosen by timing it. On an H100 that
        # cut a turn of a loop from 20 to 8 µs, and compiling by half.
        commands = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL,DYNAMIC_SLICE_FUSION"
        return {
            "xla_gpu_enable_command_buffer": commands,
            "xla_gpu_graph_min_graph_size": 1,
            "xla_gpu_autotune_level": 0,
        }
    if platform == "cpu":
        # This level takes a quarter less time to compile, and its programs run as fast. The pass that is left out
        # would make a kernel of each slice of a packed argument.
        passes = "while-loop-invariant-code-motion" + (",cpu-parallel-task-assigner" if one_thread else "")
        return {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": passes}
    return {}


def compiled_with(compile_with: Callable[[Options], Program], options: Options) -> Program:
    """Compile, and go on without any option that this XLA refuses. Its error names the option."""
    try:
        return compile_with(options)
    except jax.errors.JaxRuntimeError as error:
        known = {name: value for name, value in options.items() if name not in str(error)}
        if known == options:
            raise
    return compiled_with(compile_with, known)


def compile_once(
    name: str,
    key: Hashable,
    function: Program,
    data: PyTree,
    examples: tuple[PyTree, ...],
    placement: Placement,
    one_thread: bool = False,
    out_shardings: Sharding | None = None,
) -> Future[Program]:
    """A future of `function(data, *examples)` compiled, which is shared by calls with the same key and types.

    If the cached compilation has failed, it is started again.
    """
    data_types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), data)
    arguments = data_types, *examples
    leaves, structure = jax.tree.flatten(arguments)
    key = name, key, tuple(leaves), structure, one_thread, out_shardings

    def start() -> Future[Program]:
        with jax.enable_x64(True):
            compile_with = lower(name, function, arguments, out_shardings=out_shardings)
        return _pool.submit(compiled_with, compile_with, compiler_options(placement.platform, one_thread))

    future = _compiled.get(key, start)
    if future.done() and (future.cancelled() or future.exception()):  # memory may have run out only that once
        _compiled.discard(key)
        return _compiled.get(key, start)
    return future
