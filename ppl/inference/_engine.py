"""A target and a kernel, compiled and placed, behind calls that take and return NumPy arrays."""

from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._errors import SamplingError
from ppl._target import Record, Target
from ppl.ad._backends import is_compiled
from ppl.ad._selection import resolve
from ppl.inference._assembly import compiled, interpreted
from ppl.inference._block import Chain, Control, unpacked
from ppl.inference._hamiltonian import Point
from ppl.inference._kernel import Info, Sampler
from ppl.inference._placement import Placement
from ppl.inference._programs import gradient_function
from ppl.inference._signature import Signature
from ppl.inference._workers import Job


class Engine:
    """Arrays are indexed by chain first. They are float64 out here whatever the precision of the programs."""

    def __init__(
        self,
        target: Target,
        sampler: Sampler,
        placement: Placement,
        seed: int,
        executor: Executor | None,
        plain: bool = False,
    ) -> None:
        self.target, self.placement, self.seed = target, placement, seed
        self.kernel, self._backend = sampler._kernel, resolve(sampler.ad)
        self.signature = Signature(target, self.kernel, sampler.metric, placement)
        self.dim, self.capacity = self.signature.dim, self.signature.capacity
        assemble = compiled if is_compiled(self._backend) else interpreted
        self._workers, self._record, self.compile_time, self.gradient_cost, self.plain_gradient, self.shortcuts = (
            assemble(target, self._backend, self.signature, executor, plain)
        )

    def close(self) -> None:
        self._workers.close()

    def run(self, control: Control, chains: Chain, queries: Any = None) -> tuple[Chain, Point, Info]:
        """`control.length` transitions, which must not cross a multiple of `capacity`."""
        count, signature = self.placement.chains, self.signature
        orders, packed = signature.controls.pack(control), signature.chains.pack(chains, (count,))
        job = Job(
            self.seed, control.first, control.length, orders, range(count), packed, queries, self.placement.vectorised
        )
        size = count if job.vectorised else min(signature.group, self._workers.share(count))
        try:
            outcomes = self._workers.map([job.part(slice(start, start + size)) for start in range(0, count, size)])
        except jax.errors.JaxRuntimeError as error:
            raise SamplingError(f"the model failed while it ran: {str(error).strip().splitlines()[-1]}") from error
        packed, rows = (np.concatenate(parts, dtype=float) for parts in zip(*outcomes, strict=True))
        return signature.chains.unpack(packed, typed=False), *unpacked(rows, self.dim)

    def evaluate(self, positions: np.ndarray, tuning: Any) -> Point:
        """The density and its plain gradient at positions indexed by chain and draw."""
        points = []
        for start in range(0, positions.shape[1], self.capacity):
            piece = positions[:, start : start + self.capacity]
            probe = Control(0, piece.shape[1], self.signature.unit_mixing, tuning, max_steps=1, probing=True)
            points.append(self.run(probe, self.signature.at_rest(), piece)[1])
        return Point(*(np.concatenate(parts, axis=1) for parts in zip(*points, strict=True)))

    def evaluate_rows(self, positions: np.ndarray, tuning: Any) -> Point:
        """The same for any number of positions, dealt out over the chains."""
        chains, count = self.placement.chains, len(positions)
        padded = positions[np.arange(-(-count // chains) * chains) % count].reshape(chains, -1, self.dim)
        return Point(*(part.reshape(-1, *part.shape[2:])[:count] for part in self.evaluate(padded, tuning)))

    def record(self, positions: np.ndarray, tuning: Any) -> Record:
        """The records of positions indexed by chain and draw."""
        flat, size, batches = positions.reshape(-1, self.dim), self.signature.batch, []
        for start in range(0, len(flat), size):
            rows = flat[start : start + size]
            padded = np.zeros((size, self.dim), self.placement.dtype)
            padded[: len(rows)] = rows
            batches.append(self._record(padded, self.signature.typed(tuning), np.int32(len(rows))))

        def joined(*parts: Any) -> np.ndarray:
            whole = np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
            return whole[: len(flat)].reshape(positions.shape[:2] + whole.shape[1:])

        return jax.tree.map(joined, *batches)

    def fault(self, x: np.ndarray, tuning: Any) -> str:
        """What is not finite at a point, by site and element."""
        x, tuning = self.signature.typed((x, tuning))
        value, gradient = gradient_function(self.target, self._backend)(self.target.data, jnp.asarray(x), tuning)
        cause = self.target.explain(x, tuning)
        if not np.isfinite(value) or np.isfinite(gradient).all():
            return cause
        return f"the gradient in {self.target.coordinates.name(~np.isfinite(gradient))} is not finite; {cause}"
