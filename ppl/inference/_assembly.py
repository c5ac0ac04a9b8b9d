"""Build what a run calls: compiled programs, or for an eager backend their Python counterparts."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._errors import ModelError
from ppl._target import Record, Target
from ppl.ad import Backend
from ppl.inference import _programs as programs
from ppl.inference._block import Block
from ppl.inference._remote import Remote, exported
from ppl.inference._signature import Signature
from ppl.inference._workers import Local, cores


class Assembly(NamedTuple):
    workers: Local | Remote
    record: Callable[[np.ndarray, Any, Any], Record]  # of a batch of positions, a tuning and a count
    compile_time: float = 0.0
    gradient_cost: float = 0.0  # in operations
    plain_gradient: Callable[..., Any] | None = None
    shortcuts: Sequence[str] = ()


def compiled(
    target: Target, backend: Backend, signature: Signature, executor: Executor | None, plain: bool
) -> Assembly:
    """Compile, or find already compiled; with `plain`, take no shortcut. Call this in the precision of the run."""
    placement, kernel, shared = signature.placement, signature.kernel, signature.shared
    batch, tuning = np.empty((signature.batch, signature.dim), placement.dtype), signature.typed(target.tuning)
    split = programs.split(target, backend, batch[0], tuning, placement.on_cpu, plain)
    hoisted = split.hoisted
    block = Block(kernel, lambda data, *rest: split.gradient(hoisted.unpack(data), *rest))
    together = block.in_lockstep if kernel.in_lockstep else block.staggered
    run = signature.on_packed(together) if placement.vectorised else block.in_turn(signature.on_packed(block.one_chain))
    record = programs.recorder(
        lambda data, *rest: split.record(hoisted.unpack(data), *rest), placement.on_cpu, split.record.largest()
    )
    prepared = shared(hoisted.prepared_shapes())
    arguments = prepared, *signature.block_arguments

    started = time.perf_counter()
    with jax.enable_x64(True):
        # Lowering holds the GIL and compiling does not, so each program compiles while the next is lowered.
        with ThreadPoolExecutor(3, "ppl-compile") as pool:

            def build(name: str, key: Any, function: Any, examples: Any, **options: Any) -> Any:
                key = object() if plain else key
                return programs.compile_once(name, key, function, examples, pool, placement.on_cpu, **options)

            if executor is None:
                key = kernel, placement.vectorised and together.__name__, signature.controls.key, split.gradient.key
                running = build("block", key, run, arguments, out_shardings=placement.by_chain)
            else:
                source = exported(run, arguments, placement.devices[0])
            preparing = build(
                "prepare", hoisted.once.key, hoisted.prepare, (shared(split.data),), out_shardings=placement.shared
            )
            recording = build("record", split.record.key, record, (prepared, *shared((batch, tuning, np.int32(0)))))
        seconds = time.perf_counter() - started
        arrays = jax.device_put(split.data, placement.shared)
        data = hoisted.used(arrays), preparing.result()(arrays)

    threads = 1 if placement.vectorised else min(placement.chains, cores())
    noise = signature.noise
    workers = (
        Local(running.result(), data, noise, threads)
        if executor is None
        else Remote(executor, source, data, noise, placement)
    )
    return Assembly(
        workers,
        jax.enable_x64(True)(partial(recording.result(), data)),
        seconds,
        split.gradient.operations(),
        split.plain_gradient,
        split.shortcuts,
    )


def interpreted(
    target: Target, backend: Backend, signature: Signature, executor: Executor | None, plain: bool
) -> Assembly:
    """The same kernel in a Python loop, in the caller's thread, where a debugger can reach the model."""
    if signature.placement.vectorised or executor is not None:
        raise ModelError(
            f"{backend!r} runs in Python, one chain at a time on this CPU, so it cannot be used with ChEES, "
            "an accelerator or an executor; use jnp.where and a compiled backend"
        )

    def in_precision(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.enable_x64(signature.placement.dtype == np.float64)(function)

    def record(positions: np.ndarray, tuning: Any, count: Any) -> Record:
        records = [target.record(jnp.asarray(x), (), tuning) for x in positions[:count]]
        return jax.tree.map(lambda *rows: np.stack(rows), *records)

    block = Block(signature.kernel, in_precision(programs.gradient_function(target, backend)), compiled=False)
    run = block.in_turn(signature.on_packed(block.one_chain))
    workers = Local(lambda *arguments: run(*jax.device_put(arguments)), (), signature.noise, threads=0)
    return Assembly(workers, in_precision(record))
