"""Number the entries that a fit lacks and the terms of the log joint, and find which terms read which entries.

An *entry* is one number of a site's value, and a *term* the log density of one event. A term *reads* an entry if it
depends on it.
"""

from __future__ import annotations  # SciPy loads its parts on first use

import copy
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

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
from ppl._language.layout import SCORED
from ppl._language.reads import numbered, slabs
from ppl._language.replay import Flags, Replay
from ppl._matching.matching import Matched
from ppl._utils.arrays import Numeric, Shape, Tensor
from ppl._utils.errors import ModelError

_MAX_READS = 5 * 10**7  # pairs of a term and an entry, which take some hundreds of megabytes
_TRIED_DRAWS = 3  # of the fit, at which to test whether a term reads an entry, since one draw could hide that
_TRIED_VALUES = (np.nan, -1e3, 1e3)  # NaN spreads through arithmetic, and a far value through a comparison

Fill: TypeAlias = Callable[[Site, Array], Array]  # from a site and its known entries to its whole value


class Substitute(Replay):
    """An effect handler by which each flagged site gets its value from `fill`. The others keep their draws or data."""

    def __init__(self, matched: Matched, values: Mapping[str, Array], key: Array, flags: Flags, fill: Fill) -> None:
        super().__init__(matched.layout, values, key, typical=matched.typical)
        self._flags = flags
        self._fill = fill

    def _filled(self, site: Site, known: Tensor | None = None) -> Array:
        """Give a site the value that `fill` makes of its known entries. With none, any point of its support does."""
        if known is None:
            known = jnp.broadcast_to(site.interior, site.shape)
        site.missing = site.missing_mask = None
        site.value = self._fill(site, jnp.asarray(known, float))
        return self._typed(site, site.value)

    def param(self, site: Site) -> Tensor:
        if site.name not in self._flags:
            return super().param(site)
        return self._filled(site, super().param(site) if site.name in self.values else None)

    def observe(self, site: Site) -> Tensor:
        if site.name not in self._flags:
            return super().observe(site)
        return self._filled(site, None if site.value is None else site.filled)

    def draw(self, site: Site) -> Tensor:
        return self._filled(site) if site.name in self._flags else super().draw(site)


class Unknowns:
    """The flagged entries of some sites, and the terms of the log joint that read them.

    Entries and terms are each numbered through all the sites. "By entry" and "by term" mean in vectors of that order.

    Attributes:
        entries: by site and in its shape, the number of each flagged entry, or −1. There are `count` of them.
        terms: by site, the number of each of its terms. There are `term_count` of them.
        priors: sparse flags by term and entry, for whether the term is the entry's own density.
        parents: likewise, for whether the term reads the entry in any other way.
        bounds: of each discrete site, as its support gives them.
    """

    def __init__(self, matched: Matched, flags: Flags) -> None:
        self.matched = matched
        self.flags = dict(flags)
        self.sites = matched.layout.sites
        if not matched.layout.is_traceable:
            raise ModelError(
                f"{self.sites[next(iter(flags))].where} has entries that the fit lacks, and they can be inferred only "
                "if the body is traced; branch with jnp.where in place of `if`, or fit again with the new rows"
            )
        self.entries, self.count = numbered(flags)
        self.bounds: dict[str, tuple[Numeric | None, Numeric | None]] = {}
        graph = self._graph()
        every_term = {name: np.ones(graph.types[variable].shape, bool) for name, variable in graph.outputs.items()}
        self.terms, self.term_count = numbered(every_term)
        self.priors, self.parents = self._reads(graph)

    def _graph(self) -> Graph:
        """The graph from the flagged sites' values, and then a draw of the fit, to the terms of every site."""
        matched = self.matched

        def terms(inputs: list[Array], draw: dict[str, Array]) -> dict[str, Array]:
            by_name = dict(zip(self.flags, inputs, strict=True))

            def fill(site: Site, known: Array) -> Array:
                support = site.distribution.support
                if support.is_discrete:
                    self.bounds[site.name] = support.low, support.high
                return jnp.where(self.flags[site.name], by_name[site.name], known)

            sites = sites_of(matched.model, matched.layout, Substitute(matched, draw, random.key(0), self.flags, fill))
            scored = [site for site in sites.values() if site.kind in SCORED or site.name in self.flags]
            return {site.name: _terms_or_nan(site) for site in scored}

        inputs = [np.zeros(flags.shape) for flags in self.flags.values()]
        first_draw = {name: draws[0] for name, draws in matched.values.items()}
        return trace_afresh(terms, inputs, first_draw, inline=WRAPPERS)

    def _reads(self, graph: Graph) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        """`priors` and `parents`, from an analysis of which inputs each output of the graph depends on.

        Where the analysis says that terms read a whole axis, `_reached_terms` narrows that down.
        """
        sources = dict(zip(graph.inputs, self.flags, strict=False))
        dependence = Dependence(graph, sources)
        priors = parents = scipy.sparse.csr_array((self.term_count, self.count), dtype=bool)
        for reader, variable in graph.outputs.items():
            for source, reads in dependence(variable).items():
                name = sources[source]
                if reader in (name, self.sites[name].imputes):
                    priors = sum((self._matrix(read, reader, name) for read in reads), priors)
                    continue
                if any(axis is None for read in reads for axis in read.axes):
                    is_reached = self._reached_terms(graph, reader, name)
                    reads = [read._replace(where=read.where & is_reached) for read in reads]
                parents = sum((self._matrix(read, reader, name) for read in reads), parents)
        return priors, parents

    def _reached_terms(self, graph: Graph, reader: str, name: str) -> np.ndarray:
        """Flags for the terms of site `reader` that may change with the unknowns of site `name`, by trying values.

        The analysis of the graph alone takes each result of `cumsum` to read all of its operand, later entries
        included. Where values cannot be tried, every term is flagged.
        """
        matched = self.matched
        shape = self.terms[reader].shape
        if matched.layout.summed or self.sites[name].kind != "param" or name not in matched.values:
            return np.array(True)
        part = graph.only(graph.outputs[reader])
        is_reached = np.zeros(shape, bool)
        for draw in some_draws(matched.values, len(matched.values[name]), _TRIED_DRAWS):
            inputs = {each: draw.get(each, _data_or_ones(self.sites[each])) for each in self.flags}
            usual = host.evaluate(part, list(inputs.values()), draw)
            is_reached |= ~np.isfinite(usual)
            for value in _TRIED_VALUES:
                inputs[name] = np.full(self.flags[name].shape, value)
                is_reached |= host.evaluate(part, list(inputs.values()), draw) != usual
        return is_reached

    def _matrix(self, read: Read, reader: str, name: str) -> scipy.sparse.csr_array:
        """One way in which the terms of site `reader` read the entries of site `name`, as flags by term and entry.

        It is built through *slabs*: the sets of entries, such as a matrix's rows, that a term reads whole. More than
        `_MAX_READS` pairs are refused.
        """
        terms = self.terms[reader]
        entries = self.entries[name]
        slab_of_term, slab_of_entry = slabs(read, terms.shape, entries.shape)
        slab_of_term = np.broadcast_to(slab_of_term, terms.shape)
        is_reading = slab_of_term >= 0
        is_unknown = entries >= 0
        to_slabs = sparse_flags(terms[is_reading], slab_of_term[is_reading], (self.term_count, entries.size))
        to_entries = sparse_flags(slab_of_entry[is_unknown], entries[is_unknown], (entries.size, self.count))
        slab_sizes = np.diff(to_entries.indptr)
        if slab_sizes[slab_of_term[is_reading]].sum() > _MAX_READS:
            raise too_large([self.sites[name]], f"each term of {self.sites[reader].where} reads many of them")
        return to_slabs @ to_entries

    def only(self, is_open: np.ndarray) -> Unknowns:
        """A copy in which only the entries flagged in `is_open` are unknown. Every entry keeps its number."""
        selection = scipy.sparse.diags_array(is_open, dtype=bool)
        fewer = copy.copy(self)
        fewer.flags = self.by_site(is_open)
        fewer.priors = self.priors @ selection
        fewer.parents = self.parents @ selection
        return fewer

    def by_site(self, flags: np.ndarray) -> dict[str, np.ndarray]:
        """Flags by entry, put in the shape of each site."""
        padded = np.append(flags, False)  # which the number −1 picks
        return {name: padded[numbers] for name, numbers in self.entries.items()}

    def by_entry(self, flags: Flags) -> np.ndarray:
        """The reverse of `by_site`."""
        padded = np.zeros(self.count + 1, bool)
        for name, is_flagged in flags.items():
            padded[self.entries[name][is_flagged]] = True
        return padded[:-1]

    def entries_of(self, names: Collection[str]) -> np.ndarray:
        """Flags by entry, for the unknowns of these sites."""
        return self.by_entry({name: flags for name, flags in self.flags.items() if name in names})

    def sites_of(self, entries: np.ndarray) -> list[Site]:
        """The sites that have any of the flagged entries."""
        return [self.sites[name] for name, flags in self.by_site(entries).items() if flags.any()]

    def by_term(self, weights: Mapping[str, Numeric]) -> np.ndarray:
        """Weights in the shape of some sites' terms, put in a vector by term. The other terms get 0."""
        found = np.zeros(self.term_count)
        for name, own in weights.items():
            found[self.terms[name]] = own
        return found

    def terms_at(self, name: str, places: np.ndarray) -> np.ndarray:
        """Flags by term, for these places among one site's terms, flattened."""
        flags = np.zeros(self.term_count, bool)
        flags[self.terms[name].ravel()[places]] = True
        return flags

    def ancestors(self, evidence: np.ndarray) -> np.ndarray:
        """Flags for the entries that the flagged terms depend on, directly or through the priors of other entries.

        The rest can be drawn afterwards, from their priors.
        """
        # An event whose density cannot leave entries out is needed whole, or not at all.
        is_inseparable = self.entries_of([name for name in self.flags if not self.sites[name].takes_missing])
        needed = np.zeros(self.count, bool)
        terms = evidence
        while True:
            found = needed | (self.parents.T @ terms)
            their_priors = self.priors @ found
            found |= (self.priors.T @ their_priors) & is_inseparable
            if (found == needed).all():
                return needed
            needed = found
            terms = evidence | their_priors


def _terms_or_nan(site: Site) -> Array:
    """A site's terms. If its distribution can only be simulated, they are NaNs that read all of its arguments."""
    try:
        return site.terms()
    except (ModelError, TypeError):
        arguments = [leaf for leaf in jax.tree.leaves(site.distribution) if isinstance(leaf, jax.Array)]
        own = jnp.sum(site.value, site.event_axes)
        return jnp.nan * (own + sum(argument.sum() for argument in arguments))


def _data_or_ones(site: Site) -> np.ndarray:
    return np.nan_to_num(site.value, nan=1.0) if site.has_data else np.ones(site.shape)


def sparse_flags(rows: np.ndarray, columns: np.ndarray, shape: Shape) -> scipy.sparse.csr_array:
    """A matrix that is true at these pairs of a row and a column."""
    return scipy.sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def too_large(sites: Collection[Site], cause: str) -> ModelError:
    """The refusal of unknowns that cannot be inferred without a new fit."""
    return ModelError(
        f"the new entries of {', '.join(site.where for site in sites)} cannot be inferred accurately from the fit, as "
        f"{cause}; fit the model again with the new rows among the old"
    )
