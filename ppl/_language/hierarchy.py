"""Which parameters have a prior that is learnt, whether they are written centred or not."""

import math
from collections.abc import Collection

from ppl._graph import host
from ppl._language.layout import Layout

_MOVES = (*host.MOVES, "broadcast_in_dim", "convert_element_type", "name")
_PRODUCTS = ("mul", "div", "dot_general")


def has_learnt_prior(layout: Layout, name: str, scales: Collection[str]) -> bool:
    """Whether a parameter's prior reads another, or it is multiplied by something that reads only these `scales`."""
    if not layout.is_traceable:
        return False
    graph = layout.graph
    parameters = {graph.outputs[each].value: each for each in layout.of_kind("param")}
    if layout.dependence.sources_of(graph.outputs[name].arguments) & parameters.keys():
        return True
    moved = {graph.outputs[name].value}
    for equation in (equation for equation in graph.equations if not moved.isdisjoint(equation.inputs)):
        if equation.name in _MOVES:
            moved.update(equation.outputs)
        elif equation.name in _PRODUCTS:
            read = layout.dependence.sources_of([variable for variable in equation.inputs if variable not in moved])
            factors = {parameters[variable] for variable in read & parameters.keys()}
            if factors and factors.issubset(scales):
                return True
            moved.update(() if factors else equation.outputs)
    return False


def is_effect(layout: Layout, name: str) -> bool:
    """Whether a parameter lies below the top of a hierarchy. The scales of real effects are fewer, and constrained."""
    sizes = {each: math.prod(site.shape) for each, site in layout.of_kind("param").items()}
    scales = [each for each in sizes if sizes[each] < sizes[name] and each not in layout.unconstrained]
    return has_learnt_prior(layout, name, scales if name in layout.unconstrained else ())
