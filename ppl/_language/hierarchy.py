"""Which parameters have a prior that is learnt, whether they are written centred or not.

A prior is *learnt* if it depends on other parameters, as that of the group effects in a hierarchical model does.
"""

import math
from collections.abc import Collection

from ppl._graph import numpy_rules
from ppl._language.layout import Layout

_MOVES = (*numpy_rules.MOVES, "broadcast_in_dim", "convert_element_type", "name")  # equations that change no value
_PRODUCTS = ("mul", "div", "dot_general")


def has_learnt_prior(layout: Layout, name: str, scales: Collection[str]) -> bool:
    """Whether a parameter's prior reads another parameter, or it is written non-centred, as in `sd * z`.

    It counts as non-centred if it is multiplied by something that reads some of the parameters in `scales` and no
    others. For a body that cannot be traced, the answer is False.
    """
    if not layout.is_traceable:
        return False
    graph = layout.graph
    parameters = {graph.outputs[each].value: each for each in layout.of_kind("param")}

    def parameters_read_by(variables: list[int]) -> set[str]:
        return {parameters[source] for source in layout.dependence.sources_of(variables) if source in parameters}

    if parameters_read_by(graph.outputs[name].arguments):
        return True
    copies = {graph.outputs[name].value}  # the parameter as it is, rearranged, or multiplied by data
    for equation in graph.equations:
        if copies.isdisjoint(equation.inputs):
            continue
        if equation.name in _MOVES:
            copies.update(equation.outputs)
        elif equation.name in _PRODUCTS:
            factors = parameters_read_by([variable for variable in equation.inputs if variable not in copies])
            if not factors:
                copies.update(equation.outputs)
            elif factors.issubset(scales):
                return True
    return False


def is_effect(layout: Layout, name: str) -> bool:
    """Whether a parameter has a learnt prior, and so lies below the top of a hierarchy.

    A product such as `sd * z` counts only if z is unconstrained, and sd is constrained and has fewer entries.
    """
    sizes = {each: math.prod(site.shape) for each, site in layout.of_kind("param").items()}
    scales = [each for each in sizes if sizes[each] < sizes[name] and each not in layout.unconstrained]
    return has_learnt_prior(layout, name, scales if name in layout.unconstrained else ())
