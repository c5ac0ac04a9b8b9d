"""A model for people to read: what each site reads, as a table, as DOT text and as a picture.

A *site* is what one statement makes, and its *parents* are the sites that it reads directly. The *layout* lists the
sites, and has the graph of the traced body. A *plate* is the box that is drawn around the sites of one shape.
"""

import html
import math
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from ppl._graph.graph import Graph
from ppl._language.discovery import Variation, discover
from ppl._language.interpreter import Site
from ppl._language.layout import Interpret, Layout
from ppl._target import fixed_numbers
from ppl._utils.arrays import digest
from ppl._utils.errors import ModelError, printable, some

_MAX_SHOWN = 6  # the most numbers of a constant that a line of the table shows
_MAX_PARENTS = 12  # the most names of parents that it shows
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


class _OwnPart(NamedTuple):
    """The arithmetic between a site and the earlier ones."""

    graph: Graph
    parents: set[str]  # the sites that it starts from


def parents(interpret: Interpret, layout: Layout) -> dict[str, list[str]]:
    """By site, those that it reads directly. A body that branches on a parameter shows none."""
    if not layout.is_traceable:
        return {}
    found = {name: part.parents for name, part in _own_parts(layout).items()}
    # Data stays in NumPy, where no graph sees it. So it is changed, to see which sites then get other numbers.
    sites = layout.of_kind("data", "observe")
    data = {name: site.value for name, site in sites.items() if site.has_data and site.value.size}
    # Rolling the data by one place changes what is worked out by row. Raising it changes a summary such as the mean.
    rolled = [(name, np.roll(value, 1)) for name, value in data.items() if value.size > 1]
    raised = [(name, _raised(value)) for name, value in data.items()]
    digests = _digests(layout)
    for changes in (rolled, raised):
        for reader, name in _readers_of_data(interpret, layout, digests, changes):
            found[reader].add(name)
    order = {name: place for place, name in enumerate(layout.sites)}
    return {name: sorted(read, key=order.__getitem__) for name, read in found.items()}


def _own_parts(layout: Layout) -> dict[str, _OwnPart]:
    """By site, the part of the graph that computes its arguments, or its value, from the values of earlier sites."""
    graph = layout.graph
    earlier: dict[int, str] = {}  # by variable, the site whose value it is
    parts = {}
    for name in (name for name in layout.sites if name in graph.outputs):
        variables = graph.outputs[name]
        own = variables.value if variables.arguments is None else variables.arguments
        part = graph.only(own, given=earlier)
        read = set(jax.tree.leaves(own)).union(*(equation.inputs for equation in part.equations))
        parts[name] = _OwnPart(part, {earlier[variable] for variable in read if variable in earlier})
        earlier |= dict.fromkeys(jax.tree.leaves(variables.value), name)
    return parts


def _digests(layout: Layout) -> dict[str, str]:
    """By site, a digest of the data in its own arithmetic, and of its weights."""
    parts = _own_parts(layout)
    return {name: digest([fixed_numbers(part.graph), layout.sites[name].weights]) for name, part in parts.items()}


def _raised(value: np.ndarray) -> np.ndarray:
    """The data changed a little, so that a summary such as its sum changes too.

    Flags are negated, and fractions are nudged. Whole numbers go up by 1, but the greatest stay unless all are equal,
    so that codes remain in range.
    """
    if value.dtype.kind == "b":
        return ~value
    if (value % 1 > 0).any():
        return value * (1 + 1e-6) + 1e-9
    is_below_the_top = value < np.fmax.reduce(value, None)
    return value + (is_below_the_top if is_below_the_top.any() else 1)


def _readers_of_data(
    interpret: Interpret, layout: Layout, digests: dict[str, str], changes: list[tuple[str, np.ndarray]]
) -> Iterator[tuple[str, str]]:
    """The pairs (reader, data site) for which changing that data changes the reader's digest.

    `changes` has a new value for each data site. All are tried in one run of the body, and if that changes a digest or
    fails, each half is tried in the same way.
    """
    if not changes:
        return
    variation = Variation(returned=dict(changes))
    has_failed = False
    readers = []
    try:
        changed = _digests(discover(interpret, variation, traceable=True))
        readers = [name for name in digests if changed.get(name) != digests[name]]
    except Exception as error:  # the body need not take the changed data
        has_failed = True
        sites = layout.of_kind("param", "observe", "draw", "data")
        stopped_at = next((name for name in sites if name not in variation.reached), None)
        if isinstance(error, ModelError) and stopped_at in digests:  # a site that refuses the data has read it
            readers = [stopped_at]
    if len(changes) == 1:
        yield from ((reader, changes[0][0]) for reader in readers)
    elif readers or has_failed:
        yield from _readers_of_data(interpret, layout, digests, changes[::2])
        yield from _readers_of_data(interpret, layout, digests, changes[1::2])


def table_of_sites(interpret: Interpret, layout: Layout) -> list[list[str]]:
    """For each site, as printable text: its statement, name, shape and distribution, and what it reads."""
    reads = parents(interpret, layout)
    rows = []
    for name, site in layout.sites.items():
        sizes = list(map(str, site.shape))
        if site.dims:
            sizes = [f"{dim}: {size}" for dim, size in zip(site.dims, sizes, strict=True)]
        read = f"reads {some(reads[name], _MAX_PARENTS)}" if reads.get(name) else ""
        cells = [site.kind, name, f"({', '.join(sizes)})", _distribution_text(layout, site), read]
        rows.append(list(map(printable, cells)))
    return rows


def _distribution_text(layout: Layout, site: Site) -> str:
    """A site's distribution, with the arguments that are short constants or other sites written out."""
    graph = layout.graph
    if not site.template or not layout.is_traceable:
        return site.description
    names = {variables.value: name for name, variables in reversed(graph.outputs.items())}

    def argument_text(mark: re.Match[str]) -> str:
        """The text for one mark of the template, which is an argument's number between NUL characters."""
        variable = graph.outputs[site.name].arguments[int(mark[1])]
        known = layout.dependence.known(variable) if graph.types[variable].size <= _MAX_SHOWN else None
        if known is None:
            return names.get(variable, "…")
        return re.sub(r"\s+", " ", np.array2string(known, separator=", ", formatter={"all": "{:g}".format}))

    return re.sub("\0([0-9]+)\0", argument_text, site.template)


class ModelGraph:
    """The sites of a model and what each reads. A notebook shows it as a picture, and `source` is its DOT text."""

    def __init__(self, layout: Layout, reads: Mapping[str, list[str]]) -> None:
        sites = layout.of_kind(*_STYLES)
        nodes = {name: f"n{place}" for place, name in enumerate(sites)}
        plates = defaultdict(list)
        for name, site in sites.items():
            label = _quoted(name, f"~ {site.family}") if site.family else _quoted(name)
            plates[_plate_title(site)].append(f"{nodes[name]} [label={label}, {_STYLES[site.kind]}]")
        lines = plates.pop("", [])
        for place, (title, members) in enumerate(plates.items()):
            lines.append(f"subgraph cluster_{place} {{")
            lines.append(f"  label={_quoted(title)}; labeljust=r; labelloc=b; style=rounded")
            lines += [f"  {member}" for member in members]
            lines.append("}")
        for name in sites:
            lines += [f"{nodes[parent]} -> {nodes[name]}" for parent in reads.get(name, ()) if parent in nodes]
        self.source = "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"

    def __repr__(self) -> str:
        return self.source

    def svg(self) -> str:
        """The picture, as Graphviz draws it."""
        program = shutil.which("dot")
        if program is None:
            raise ModelError(_NO_DOT)
        drawn = subprocess.run([program, "-Tsvg"], input=self.source, capture_output=True, encoding="utf-8")
        if drawn.returncode:
            raise ModelError(f"Graphviz could not draw this graph: {drawn.stderr.strip()}")
        return drawn.stdout

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.svg()}
        except ModelError as error:
            return {"text/plain": str(error), "text/html": f"<p>{html.escape(str(error))}</p>"}


def _plate_title(site: Site) -> str:
    """The title of the box around the sites of one shape. A single number has none."""
    if site.dims:
        return " × ".join(f"{dim} ({size})" for dim, size in zip(site.dims, site.shape, strict=True))
    return " × ".join(map(str, site.shape)) if math.prod(site.shape) > 1 else ""


def _quoted(*lines: str) -> str:
    """Lines of a user's text as one DOT string. DOT reads backslashes and entities even within quotes."""
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
