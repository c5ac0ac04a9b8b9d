"""What a run would cost on a device, in seconds, by which an engine and a device are chosen.

A price reads no clock and no count of cores, so that a seed gives the same draws on any machine of the same kind. The
rates were set by whole fits on CPUs and on an H100, and are good to a factor of two or three. A placement is the
devices and the precision of a run.
"""

import math
from typing import NamedTuple

from ppl._graph.graph import Graph, programs_of
from ppl._regression.prices import step_of_nuts
from ppl.inference._placement import Placement

TRANSITIONS = 1350  # of a default fit. More draws must not change the first ones, so every run is priced at so many
STEPS = 16  # that NUTS usually takes for a draw
_CORES = 4  # that every CPU is taken to have
_CPU_OPERATION = 0.25e-9  # for an operation of a log density, with its share of the gradient
_ACCELERATOR_OPERATION = 0.002e-9
_WAIT = 8e-6  # seconds that an accelerator takes for a turn of a loop, however little it has to do
_WAITS_IN_A_STEP = 30  # of a sampler, for its many small kernels
_ACCELERATOR_START = 2.5  # the extra seconds that an accelerator takes to compile, and to get the data
_OPEN_TURNS = 50  # that a loop of open length is taken to make, as an adaptive solver might


class Work(NamedTuple):
    """What one chain does in one step."""

    operations: float
    waits: float = 0  # the turns of its loops, which an accelerator takes one after another

    @classmethod
    def of(cls, graph: Graph, parts: int = 1) -> "Work":
        """The work of a log density and its gradient, which goes back through each loop."""
        return cls(parts * graph.operations(), 2 * _turns(graph))

    def seconds(self, placement: Placement, steps: float) -> float:
        """The estimated seconds for so many steps of all the chains, with an accelerator's time to start."""
        if placement.on_cpu:
            return steps * math.ceil(placement.chains / _CORES) * self.operations * _CPU_OPERATION
        waiting = (_WAITS_IN_A_STEP + self.waits) * _WAIT
        working = placement.chains * self.operations * _ACCELERATOR_OPERATION / len(placement.devices)
        return _ACCELERATOR_START + steps * (waiting + working)


def nuts_seconds(work: Work, dim: int, placement: Placement) -> float:
    """The estimated seconds of a default fit by NUTS, for a log density that takes this work."""
    step = work._replace(operations=step_of_nuts(dim, work.operations))
    return step.seconds(placement, TRANSITIONS * STEPS)


def _turns(graph: Graph) -> float:
    """The turns of all the loops in one run, with those of inner loops for each turn of the outer."""
    total = 0.0
    for equation in graph.equations:
        inner = sum(_turns(Graph.of(part)) for part in programs_of(equation.eqn))
        turns = _OPEN_TURNS if equation.eqn.primitive.name == "while" else equation.params.get("length", 0)
        total += turns + max(turns, 1) * inner
    return total
