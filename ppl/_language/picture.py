"""A model as a directed graph: what each site reads, and that as DOT text and as a picture."""

import html
import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ppl._graph.graph import Graph
from ppl._language.discovery import Variation, discover
from ppl._language.interpreter import Site
from ppl._language.layout import Interpret, Layout
from ppl._target import fixed_numbers
from ppl._utils.arrays import digest
from ppl._utils.errors import ModelError, printable

_FAILED = ""  # stands for a site that is not known
_MAX_SHOWN = 6  # numbers of a constant
_STYLES = {
    "param": "shape=ellipse",
    "draw": "shape=ellipse, style=dashed",
    "observe": "shape=ellipse, style=filled, fillcolor=lightgrey",
    "fixed": "shape=ellipse, style=filled, fillcolor=lightgrey",
    "deterministic": "shape=box",
    "factor": "shape=octagon",
    "data": 'shape=box, style="rounded,filled", fillcolor=lightgrey',
}
_NO_DOT = (
    "To draw this graph, install Graphviz, which has the program dot: conda install graphviz, brew install graphviz or "
    "apt install graphviz. Its text is in .source."
)


def parents(interpret: Interpret, layout: Layout) -> dict[str, list[str]]:
    """By site, those that it reads directly. A body that branches on a parameter shows none."""
    if not layout.is_traceable:
        return {}
    found = {name: set(read) for name, (_, read) in _own_parts(layout).items()}
    numbers = _numbers(layout)

    def readers(changed: dict[str, np.ndarray]) -> set[str]:
        try:
            other = discover(interpret, Variation(returned=changed), traceable=True)
        except Exception as error:  # the body does not take the changed data, so the site that says so has read it
            return {name for name in found if str(error).startswith(layout.sites[name].where)} or {_FAILED}
        others = _numbers(other)
        return {name for name in found if others.get(name) != numbers[name]}

    def search(changed: list[tuple[str, np.ndarray]]) -> None:
        """By halves, since most outcomes are read by nothing."""
        names = readers(dict(changed)) if changed else set()
        if names and len(changed) > 1:
            search(changed[::2])
            search(changed[1::2])
            return
        for name in names - {_FAILED}:
            found[name].add(changed[0][0])

    # Data stays in NumPy, where no graph sees it. So it is changed, to see which sites then get other numbers.
    sites = layout.of_kind("data", "observe").items()
    known = {name: site.value for name, site in sites if isinstance(site.value, np.ndarray) and site.value.size}
    search([(name, np.roll(value, 1)) for name, value in known.items() if value.size > 1])
    search([(name, _raised(value)) for name, value in known.items()])
    order = {name: place for place, name in enumerate(layout.sites)}
    return {name: sorted(read, key=order.__getitem__) for name, read in found.items()}


def distribution_text(layout: Layout, name: str) -> str:
    """A site's distribution, with the arguments that are short constants or other sites written out."""
    site, graph = layout.sites[name], layout.graph
    if not (site.template and layout.is_traceable):
        return site.description
    names = {variables.value: each for each, variables in reversed(graph.outputs.items())}

    def show(match: re.Match[str]) -> str:
        variable = graph.outputs[name].arguments[int(match[1])]
        known = layout.dependence.known(variable) if graph.types[variable].size <= _MAX_SHOWN else None
        if known is None:
            return names.get(variable, "…")
        return re.sub(r"\s+", " ", np.array2string(known, separator=", ", formatter={"all": "{:g}".format}))

    return re.sub("\0([0-9]+)\0", show, site.template)


def _numbers(layout: Layout) -> dict[str, str]:
    """By site, a digest of the data in its own arithmetic, and of its weights."""
    weights = {name: 1 if site.weights is None else site.weights for name, site in layout.sites.items()}
    return {name: digest([fixed_numbers(part), weights[name]]) for name, (part, _) in _own_parts(layout).items()}


def _raised(value: np.ndarray) -> np.ndarray:
    """Other values, with another sum. Whole numbers stay whole, and within their range if they have one."""
    if value.dtype.kind == "b":
        return ~value
    if (value % 1 > 0).any():
        return value * (1 + 1e-6) + 1e-9
    is_below_the_top = value < np.fmax.reduce(value, None)
    return value + (is_below_the_top if is_below_the_top.any() else 1)


def _own_parts(layout: Layout) -> dict[str, tuple[Graph, list[str]]]:
    """By site, the arithmetic between it and the earlier sites, and which of those it starts from."""
    graph, earlier, parts = layout.graph, dict[int, str](), {}
    for name, variables in ((name, graph.outputs[name]) for name in layout.sites if name in graph.outputs):
        own = variables.value if variables.arguments is None else variables.arguments
        part = graph.only(own, given=earlier)
        read = {variable for equation in part.equations for variable in equation.inputs}.union(jax.tree.leaves(own))
        parts[name] = part, [earlier[variable] for variable in read if variable in earlier]
        earlier |= dict.fromkeys(jax.tree.leaves(variables.value), name)
    return parts


class ModelGraph:
    """The sites of a model and what each reads. A notebook shows it as a picture, and `source` is its DOT text."""

    def __init__(self, layout: Layout, reads: Mapping[str, list[str]]) -> None:
        sites = layout.of_kind(*_STYLES)
        nodes, plates = {name: f"n{place}" for place, name in enumerate(sites)}, dict[str, list[str]]()
        for name, site in sites.items():
            family = [f"~ {site.family}"] if site.family else []
            plates.setdefault(_plate(site), []).append(
                f"{nodes[name]} [label={_quoted(name, *family)}, {_STYLES[site.kind]}]"
            )
        lines = plates.pop("", [])
        for place, (title, members) in enumerate(plates.items()):
            lines.append(f"subgraph cluster_{place} {{")
            lines += [
                f"  label={_quoted(title)}; labeljust=r; labelloc=b; style=rounded",
                *(f"  {m}" for m in members),
                "}",
            ]
        lines += [
            f"{nodes[parent]} -> {nodes[name]}" for name in sites for parent in reads.get(name, ()) if parent in nodes
        ]
        self.source = "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def __repr__(self) -> str:
        return self.source

    def svg(self) -> str:
        """The picture, as Graphviz draws it."""
        if (program := shutil.which("dot")) is None:
            raise ModelError(_NO_DOT)
        drawn = subprocess.run([program, "-Tsvg"], input=self.source, capture_output=True, encoding="utf-8")
        if drawn.returncode:
            raise ModelError(f"Graphviz could not draw this graph: {drawn.stderr.strip()}")
        return drawn.stdout

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg()}
        except ModelError as error:
            return {"text/plain": str(error), "text/html": f"<p>{html.escape(str(error))}</p>"}


def _plate(site: Site) -> str:
    if site.dims:
        return " × ".join(f"{dim} ({size})" for dim, size in zip(site.dims, site.shape, strict=True))
    return " × ".join(map(str, site.shape)) if math.prod(site.shape) > 1 else ""


def _quoted(*lines: str) -> str:
    """DOT reads backslashes and entities even within quotes."""
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
