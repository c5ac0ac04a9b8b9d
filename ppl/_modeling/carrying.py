"""Which labelled dimension an axis of a parameter runs over, when its statement does not say."""

import contextlib
from functools import cache

import numpy as np

from ppl._compiler.graph import Step
from ppl._compiler.structure import Axis, Structure
from ppl._modeling.discovery import Variation, discover
from ppl._modeling.layout import Interpret, Layout


def carried_dimensions(interpret: Interpret, layout: Layout) -> dict[str, list[str | None]]:
    """For each axis of each parameter, its labelled dimension or None."""
    labelled = {name: each.size for name, each in layout.dimensions.items() if each.labels is not None}
    named = {axis: dim for site in layout.sites.values() for axis, dim in layout.axes(site) if dim in labelled}

    @cache
    def rotated(dim: str) -> Structure | None:
        """Codes and data are plain NumPy in a body. What was made from them shows when they are moved."""
        with contextlib.suppress(ValueError, IndexError):
            other = discover(interpret, Variation(rotated=dim), traceable=True)
            if other.graph.types == layout.graph.types:
                return other.structure
        return None

    def carried(start: Axis, size: int) -> str | None:
        candidates = [dim for dim, own in labelled.items() if own == size]
        if start in named or not candidates or not layout.is_traceable:
            return named.get(start)
        alike = list(layout.structure.alike(start, layout.graph.outputs))
        nearest = next((named[axis] for axis, _ in alike if axis in named), None)
        follows = (dim for dim in candidates if any(_follows(layout.structure, rotated(dim), *each) for each in alike))
        return nearest or next(follows, None)

    return {
        name: [carried((layout.graph.outputs[name].value, axis), size) for axis, size in enumerate(site.shape)]
        for name, site in layout.of_kind("param").items()
    }


def _follows(plain: Structure, rotated: Structure | None, axis: Axis, steps: list[Step]) -> bool:
    """Whether data along this axis, or the places at which it is looked up, moved on with the dimension."""
    if rotated is None:
        return False
    slot, number = axis
    if (old := plain.known(slot)) is not None and (new := rotated.known(slot)) is not None:
        return not np.array_equal(old, new) and np.allclose(np.roll(old, 1, number), new)
    twins = {step.outputs: step for step in rotated.graph.steps}
    for step in (step for step in steps if step.inputs[0] == slot and step.outputs in twins):
        before = plain.rule(step, 0, step.outputs[0]).axes[number]
        after = rotated.rule(twins[step.outputs], 0, step.outputs[0]).axes[number]
        if (
            isinstance(before, np.ndarray)
            and isinstance(after, np.ndarray)
            and np.array_equal((before + 1) % plain.graph.types[slot].shape[number], after)
        ):
            return True
    return False
