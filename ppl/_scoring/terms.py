"""What scores are made of, as functions of one draw: the terms of a site, and the draw's own coordinates.

A *site* is a named statement of the model. An *event* is a set of its entries with one joint density, such as a vector.
A *term* is the log density of one event or one entry. A row with a whole weight of n stands for n identical *copies*.
"""

from collections.abc import Collection, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl._fit.replaying import ForOneDraw, for_each_draw, sites_of, tables_of
from ppl._language.density import Density
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._language.replay import Replay
from ppl._matching.matching import Matched
from ppl._rewrites.enumeration import StateSum
from ppl._scoring.outcome import copies_of
from ppl._scoring.shared_values import with_shared_values_summed
from ppl._utils.errors import ModelError
from ppl.distributions._supports import Circle

TOLERANCE = 0.02  # in the log of an integral; about the error that 4,000 draws leave in a score


def pointwise(matched: Matched, names: Collection[str], *, by_entry: bool = False, by_copy: bool = False) -> ForOneDraw:
    """A function of one draw that gives the weighted log density of each term of these sites.

    A discrete value that only one row reads is summed out of that row. With `by_entry`, each entry of a vector gets
    its density given the vector's others. With `by_copy`, a row of a whole weight gives the term of one copy.
    """
    layout = matched.layout
    own_values = list(layout.plan.row_level) if layout.summed and _likelihoods(layout, names) else []
    plan = layout.reading.together(own_values) if own_values else None  # for summing the rows' own discrete values out

    def terms_of(site: Site) -> Array:
        """The site's unweighted terms: one for each event, or with `by_entry` one for each entry."""
        if not by_entry or site.batch_shape == site.shape or site.completed is not None:
            return site.terms()
        try:
            return site.distribution._logpdf_by_entry(site.filled, site.absent)
        except ModelError as error:
            raise ModelError(f"{site.where}: {error}") from error

    def weighted(site: Site, terms: Array) -> Array:
        terms = site.weighted(terms)
        return terms / copies_of(site, terms.ndim) if by_copy and site.has_copies else terms

    def at_one_draw(values: Mapping[str, Array], key: Array) -> dict[str, Array]:
        def sites_given(discrete: dict[str, Array]) -> dict[str, Site]:
            """Run the model at this draw, with these values in place of its discrete parameters."""
            unseen = {name: flags for name, flags in matched.unseen.items() if name not in discrete}
            handler = Replay(layout, {**values, **discrete}, key, unseen, matched.typical)
            return sites_of(matched.model, layout, handler)

        sites = sites_given({})
        terms = {name: terms_of(sites[name]) for name in names}
        if plan:
            summed = StateSum(plan, layout.sites, tables_of(plan, layout, sites_given))
            for name in names:
                if name in plan.scopes and terms[name].shape == sites[name].batch_shape:
                    terms[name] = summed.pointwise(name, terms[name])
        return {name: weighted(sites[name], terms[name]) for name in names}

    return at_one_draw


def given_the_others(
    matched: Matched, names: Collection[str], *, by_entry: bool = False, by_copy: bool = False
) -> tuple[ForOneDraw, int]:
    """Like `pointwise`, but discrete values that several fitted rows share are summed out too, given the other rows.

    Also returns the size of the largest table of discrete states at one draw, by which callers size their batches.
    """
    at_one_draw = pointwise(matched, names, by_entry=by_entry, by_copy=by_copy)
    likelihoods = _likelihoods(matched.layout, names)
    if not (matched.is_fitted and likelihoods and matched.layout.summed):
        return at_one_draw, 1
    return with_shared_values_summed(at_one_draw, matched, likelihoods, by_entry=by_entry, by_copy=by_copy)


def _likelihoods(layout: Layout, names: Collection[str]) -> list[str]:
    return [name for name in names if layout.sites[name].is_likelihood]


def density_of(site: Site, flags: np.ndarray) -> Array:
    """The weighted log density of just the flagged entries of a running site, event by event."""
    by_event = flags.reshape(*site.batch_shape, -1)
    are_events_whole = (by_event == by_event[..., :1]).all()
    if are_events_whole and not site.time_axis:
        return site.weighted(jnp.where(by_event[..., 0], site.terms(), 0))
    return site.weighted(site.distribution._logpdf_present(site.filled, site.absent | ~flags))


def unconstrained(matched: Matched, generator: np.random.Generator) -> np.ndarray:
    """The draws in the model's own unconstrained coordinates, by draw and coordinate.

    An angle is sampled as a point in the plane. The fit does not keep its radius, so that is drawn afresh.
    """
    layout = matched.layout
    count = len(next(iter(matched.values.values())))

    def at_one_draw(values: Mapping[str, Array], _: Array) -> dict[str, Array]:
        # The handler records the unconstrained form of each given value, so the zeros are only a placeholder.
        handler = Density(layout, jnp.zeros(layout.coordinates.dim), given=values)
        matched.model._interpret(handler, eager=not layout.is_traceable)
        return handler.unconstrained

    parts = for_each_draw(at_one_draw, matched.values, count, layout, layout.coordinates)
    for name in layout.angles:
        log_radius = Circle.SPREAD * generator.normal(size=(*parts[name].shape[:-1], 1))
        parts[name] = parts[name] * np.exp(log_radius)
    return np.concatenate([part.reshape(count, -1) for part in parts.values()], axis=1, dtype=float)
