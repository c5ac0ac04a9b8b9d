"""Number the entries that a fit lacks and the terms of the log joint, and find which terms read which entries."""

from __future__ import annotations  # SciPy loads its parts on first use

import copy
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, random

from ppl._fit.replaying import sites_of, some_draws
from ppl._graph import host
from ppl._graph.dependence import Dependence, Read
from ppl._graph.graph import WRAPPERS, Graph
from ppl._graph.tracing import trace_afresh
from ppl._language.interpreter import Site
from ppl._language.replay import Flags, Replay
from ppl._matching.matching import Matched
from ppl._utils.errors import ModelError

_MAX_READS = 5 * 10**7  # pairs of a term and an entry
_SCORED = ("param", "observe", "draw", "fixed", "factor")
Fill = Callable[[Site, Array], Array]  # of a site and its known entries, to its whole value


class Substitute(Replay):
    """Each flagged site gets its value from `fill`. The others keep their draws or their data."""

    def __init__(self, matched: Matched, values: Mapping[str, Any], key: Array, flags: Flags, fill: Fill) -> None:
        super().__init__(matched.layout, values, key, typical=matched.typical)
        self._flags, self._fill = flags, fill

    def _filled(self, site: Site, known: Any = None) -> Array:
        if known is None:
            known = jnp.broadcast_to(site.distribution.support.interior(site.shape[site.batch_ndim :]), site.shape)
        site.missing = site.missing_mask = None
        site.value = self._fill(site, jnp.asarray(known, float))
        return self._typed(site, site.value)

    def param(self, site: Site) -> Any:
        if site.name not in self._flags:
            return super().param(site)
        return self._filled(site, super().param(site) if site.name in self.values else None)

    def observe(self, site: Site) -> Any:
        if site.name not in self._flags:
            return super().observe(site)
        return self._filled(site, None if site.value is None else site.filled)

    def draw(self, site: Site) -> Any:
        return self._filled(site) if site.name in self._flags else super().draw(site)


def _terms_or_nan(site: Site) -> Array:
    """A distribution that can only be simulated is taken to read all of its arguments."""
    try:
        return site.terms()
    except (ModelError, TypeError):
        leaves = [leaf for leaf in jax.tree.leaves(site.distribution) if isinstance(leaf, jax.Array)]
        own = jnp.reshape(site.value, (*site.batch_shape, -1)).sum(-1)
        return jnp.nan * (own + sum(leaf.sum() for leaf in leaves))


class Unknowns:
    """`priors` and `parents` are by term and entry: whether the term is the entry's own density, or else reads it."""

    def __init__(self, matched: Matched, flags: Flags) -> None:
        self.matched, self.flags, self.sites = matched, dict(flags), matched.layout.sites
        if not matched.layout.is_traceable:
            raise ModelError(
                f"{self.sites[next(iter(flags))].where} has entries that the fit lacks, and they can be inferred only "
                "if the body is traced; branch with jnp.where in place of `if`, or fit again with the new rows"
            )
        self.entries, self.count = _numbered(flags)
        self.bounds: dict[str, tuple[Any, Any]] = {}  # of the discrete sites, as their supports give them
        graph = self._graph()
        shapes = {name: graph.types[variable].shape for name, variable in graph.outputs.items()}
        self.terms, self.term_count = _numbered({name: np.ones(shape, bool) for name, shape in shapes.items()})
        self.priors, self.parents = self._reads(graph)

    def _graph(self) -> Graph:
        """The graph from the flagged sites' values, and then the fit's, to the terms of every site."""
        matched = self.matched

        def terms(inputs: list[Array], values: dict[str, Array]) -> dict[str, Array]:
            by_name = dict(zip(self.flags, inputs, strict=True))

            def fill(site: Site, known: Array) -> Array:
                if site.distribution.support.is_discrete:
                    self.bounds[site.name] = site.distribution.support.low, site.distribution.support.high
                return jnp.where(self.flags[site.name], by_name[site.name], known)

            sites = sites_of(
                matched.model, matched.layout, Substitute(matched, values, random.key(0), self.flags, fill)
            )
            scored = [site for site in sites.values() if site.kind in _SCORED]
            return {site.name: _terms_or_nan(site) for site in scored if site.kind != "draw" or site.name in self.flags}

        inputs = [np.zeros(each.shape) for each in self.flags.values()]
        return trace_afresh(terms, inputs, {name: each[0] for name, each in matched.values.items()}, inline=WRAPPERS)

    def _reads(self, graph: Graph) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        sources = dict(zip(graph.inputs, self.flags, strict=False))
        structure, shape = Dependence(graph, sources), (self.term_count, self.count)
        priors, parents = scipy.sparse.csr_array(shape, dtype=bool), scipy.sparse.csr_array(shape, dtype=bool)
        for reader, variable in graph.outputs.items():
            for source, reads in structure(variable).items():
                name = sources[source]
                is_own = reader in (name, self.sites[name].imputes)
                is_loose = not is_own and any(axis is None for read in reads for axis in read.axes)
                where = self._sensitive(graph, reader, name) if is_loose else True
                for read in reads:
                    matrix = self._matrix(read._replace(where=read.where & where), reader, name)
                    priors, parents = (priors + matrix, parents) if is_own else (priors, parents + matrix)
        return priors, parents

    def _sensitive(self, graph: Graph, reader: str, name: str) -> Any:
        """Which terms a site's new entries reach. The analysis takes `cumsum` to read later entries too."""
        matched, part = self.matched, graph.only(graph.outputs[reader])
        if matched.layout.summed or self.sites[name].kind != "param" or name not in matched.values:
            return True
        flags = np.zeros(self.terms[reader].shape, bool)
        for values in some_draws(matched.values, len(matched.values[name]), 3):
            inputs = {each: values.get(each, self._present(each)) for each in self.flags}
            found = []
            for value in (values[name], np.nan, -1e3, 1e3):
                inputs[name] = np.broadcast_to(value, self.flags[name].shape)
                found.append(host.evaluate(part, [list(inputs.values()), values]))
            flags |= ~np.isfinite(found[0]) | (np.array(found) != found[0]).any(0)
        return flags

    def _present(self, name: str) -> np.ndarray:
        value = self.sites[name].value
        return np.nan_to_num(value, nan=1.0) if isinstance(value, np.ndarray) else np.ones(self.sites[name].shape)

    def _matrix(self, read: Read, reader: str, name: str) -> scipy.sparse.csr_array:
        """A term reads a slab of the site: one place along some axes, and all of the others."""
        terms, entries = self.terms[reader], self.entries[name]
        slabs, own_slabs = np.zeros(terms.shape, int), np.zeros(entries.shape, int)
        for axis, (place, size) in enumerate(zip(read.places(terms.shape), entries.shape, strict=True)):
            if place is not None:
                slabs = slabs * size + place
                own_slabs = own_slabs * size + host.positions(size, axis, entries.ndim)
        is_reading, is_new = np.broadcast_to(read.where, terms.shape), entries >= 0
        to_slabs = _pairs(terms[is_reading], slabs[is_reading], (self.term_count, entries.size))
        to_entries = _pairs(own_slabs[is_new], entries[is_new], (entries.size, self.count))
        if np.diff(to_entries.indptr)[slabs[is_reading]].sum() > _MAX_READS:
            raise too_large([self.sites[name]], f"each term of {self.sites[reader].where} reads many of them")
        return to_slabs @ to_entries

    def only(self, is_open: np.ndarray) -> Unknowns:
        """With the other entries known after all."""
        fewer, kept = copy.copy(self), scipy.sparse.diags_array(is_open, dtype=bool)
        fewer.flags = self.by_site(is_open)
        fewer.priors, fewer.parents = self.priors @ kept, self.parents @ kept
        return fewer

    def by_site(self, flags: np.ndarray) -> dict[str, np.ndarray]:
        """Flags by entry, in the shape of each site."""
        return {name: np.append(flags, False)[numbers] for name, numbers in self.entries.items()}

    def by_entry(self, flags: Flags) -> np.ndarray:
        """The reverse of `by_site`."""
        found = np.zeros(self.count + 1, bool)
        for name, each in flags.items():
            found[self.entries[name][each]] = True
        return found[:-1]

    def by_term(self, weights: Mapping[str, Any]) -> np.ndarray:
        """Numbers in the shape of some sites' terms, and 0 for the others'."""
        found = np.zeros(self.term_count)
        for name, each in weights.items():
            found[self.terms[name]] = each
        return found

    def ancestors(self, evidence: np.ndarray) -> np.ndarray:
        """The entries that these terms depend on. The others can be drawn afterwards, from their priors."""
        whole = self.by_entry({name: each for name, each in self.flags.items() if not self.sites[name].takes_missing})
        needed, terms = np.zeros(self.count, bool), evidence
        while True:
            found = needed | (self.parents.T @ terms)
            priors = self.priors @ found
            found |= (self.priors.T @ priors) & whole
            if (found == needed).all():
                return needed
            needed, terms = found, evidence | priors

    def sites_of(self, entries: np.ndarray) -> list[Site]:
        return [self.sites[name] for name, flags in self.by_site(entries).items() if flags.any()]


def _numbered(flags: Flags) -> tuple[dict[str, np.ndarray], int]:
    """A number for each flagged place, running through all the arrays, and −1 elsewhere; and their count."""
    numbers, count = {}, 0
    for name, each in flags.items():
        numbers[name] = np.where(each, count + np.cumsum(each).reshape(np.shape(each)) - 1, -1)
        count += int(np.sum(each))
    return numbers, count


def _pairs(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(math.prod(rows.shape), bool), (rows, columns)), shape)


def too_large(sites: Collection[Site], cause: str) -> ModelError:
    return ModelError(
        f"the new entries of {', '.join(site.where for site in sites)} cannot be inferred accurately from the fit, as "
        f"{cause}; fit the model again with the new rows among the old"
    )
