"""What may be wrong with a fit, and what to try."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ppl._diagnostics.causes import cause_of
from ppl._diagnostics.convergence import MIN_DRAWS, Element, Elements
from ppl._diagnostics.tails import heavy_tailed
from ppl._fit.fit import SAMPLE, Fit, groups_of
from ppl._utils.errors import printable, some
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

_MIN_ESS = 400
_MIN_ENERGY_FRACTION = 0.3
_MILD_RHAT = 1.05
_NAMED = 4


@dataclass(frozen=True)
class Problem:
    kind: str
    finding: str
    advice: str

    def __str__(self) -> str:
        return printable(f"{self.finding}. {self.advice}.")


@dataclass(frozen=True)
class Diagnosis:
    """The report of `ppl.diagnose`. It prints as text, and shows as HTML in a notebook."""

    problems: tuple[Problem, ...]
    summary: str

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join([self.summary, *(f"- {problem}" for problem in self.problems)])

    def _repr_html_(self) -> str:
        def item(problem: Problem) -> str:
            return printable(f"<li><b>{html.escape(problem.finding)}.</b> {html.escape(problem.advice)}.</li>")

        items = "".join(map(item, self.problems))
        return f"<p>{html.escape(self.summary)}</p>" + (f"<ul>{items}</ul>" if items else "")


@leaving_filters_as_found()
def diagnose(fit: Fit) -> Diagnosis:
    """Check every element of a fit for divergences, R-hat, sample size, tree depth and energy.

    Args:
        fit: from `sample`, `approximate` or `load`.

    Returns:
        A report with `ok`, `summary` and `problems`, each of which has `kind`, `finding` and `advice`.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.diagnose(fit)
        Checked 1 values in 4 chains of 1000 draws: no problems found.
    """
    groups = groups_of(fit, "diagnose", needs="posterior")
    elements = Elements(groups["posterior"])
    problems = tuple(_problems(elements, list(elements), groups.get("sample_stats")))
    found = {0: "no problems found", 1: "1 problem"}.get(len(problems), f"{len(problems)} problems")
    summary = f"Checked {elements.count} values in {elements.chains} chains of {elements.draws} draws: {found}."
    if moved := _rescued(groups["posterior"], negligible=True):
        summary += f" Warm-up restarted chain {moved} from another chain, out of a mode of negligible mass."
    return Diagnosis(problems, summary)


def approximation_problem(posterior: "Dataset") -> Problem | None:
    doubt = json.loads(posterior.attrs.get("doubt", "null"))
    return doubt and Problem("approximation", f"The approximation is poor: {doubt}", "Use ppl.sample")


def _rescued(posterior: "Dataset", *, negligible: bool) -> str:
    moves = json.loads(posterior.attrs.get("rescues", "[]"))
    return some(sorted({move["chain"] for move in moves if move["negligible"] == negligible}))


def suspected_problems(fit: Fit) -> Iterator[str]:
    """The same checks, on the elements that a quick screen does not clear."""
    groups = groups_of(fit, "sample")
    elements, statistics = Elements(groups["posterior"]), groups["sample_stats"]
    checked, is_cut = elements.screened(_least_ess(elements))
    for problem in _problems(elements, checked, statistics):
        may_have_more = is_cut and problem.kind in ("rhat", "ess")
        yield f"{problem} There may be more; ppl.diagnose(fit) lists all." if may_have_more else str(problem)


def _least_ess(elements: Elements) -> int:
    return min(_MIN_ESS, 100 * elements.chains)


def _problems(elements: Elements, checked: list[Element], statistics: "Dataset | None") -> Iterator[Problem]:
    if elements.posterior.attrs.get("partial"):
        yield Problem(
            "partial",
            f"The run was interrupted, so the fit is partial: {elements.draws} draws a chain",
            "Run it again for the rest; with checkpoint= it goes on from here",
        )
    if "pareto_k" in elements.posterior.attrs:  # these draws are no chain, so there is no mixing to check
        yield from filter(None, [approximation_problem(elements.posterior)])
        checked, statistics = [], None
    for message in json.loads(elements.posterior.attrs.get("failed_checks", "[]")):
        finding, _, advice = message.rstrip(".").partition("; ")
        yield Problem("check", finding, advice[:1].upper() + advice[1:] or "Look at the model's ppl.check")
    if moved := _rescued(elements.posterior, negligible=False):
        yield Problem(
            "rescue",
            f"Warm-up restarted chain {moved} from another chain, out of a region of far lower density whose mass "
            "could not be measured",
            "R-hat cannot see a mode that was there. If there may be several, start chains in each with init=, "
            "which are never moved",
        )
    if lost := json.loads(elements.posterior.attrs.get("lost_mode", "{}")):
        yield Problem(
            "lost mode",
            f"In warm-up chain {lost['chain']} left a separate mode, with about {lost['share']:.0%} of the mass by "
            "its curvature, and no draw lies in it",
            "Remove a symmetry with Ordered, or a spurious mode with a firmer prior; or fit each mode apart",
        )
    if far := elements.posterior.attrs.get("far_from_prior"):
        yield Problem(
            "prior conflict",
            f"The posterior of {far} lies far outside its own prior, so a mode with more mass may lie nearer to the "
            "prior, where no chain went",
            "Put the prior on the scale of the data; or if it is meant, try init= at its centre, and compare lp",
        )
    if statistics is not None and elements.draws:
        yield from _sampler_problems(elements, statistics.transpose(*SAMPLE, ...))
    if elements.draws:
        lp = statistics["lp"].transpose(*SAMPLE).values if statistics is not None and "lp" in statistics else None
        yield from _mixing_problems(elements, checked, lp)


def _mixing_problems(elements: Elements, checked: list[Element], lp: np.ndarray | None) -> Iterator[Problem]:
    def worst(values: dict[Element, float], digits: int, sign: int) -> str:
        order = sorted(values, key=lambda which: sign * values[which])
        rest = f" and {len(order) - _NAMED} more" if len(order) > _NAMED else ""
        return ", ".join(f"{elements.label(which)} ({values[which]:.{digits}f})" for which in order[:_NAMED]) + rest

    def explained(kind: str, finding: str, advice: str, at_fault: list[Element]) -> Problem:
        cause = cause_of(elements, at_fault, lp) if at_fault else None
        return Problem(kind, f"{finding}; {cause.finding}", cause.advice) if cause else Problem(kind, finding, advice)

    if broken := elements.pick(np.flatnonzero(elements.scores(lambda x: ~np.isfinite(x).all((0, 1))))):
        yield Problem(
            "not finite",
            f"Some draws of {some(dict.fromkeys(which.variable for which in broken))} are NaN or infinite",
            "Look for an overflow, an improper prior, or a function outside its domain",
        )
    measures = {which: found for which in checked if (found := elements.measure(which)) is not None}
    nested = elements.groups is not None
    if high := {which: found.rhat for which, found in measures.items() if found.rhat > found.rhat_limit}:
        limit = min(measures[which].rhat_limit for which in high)
        advice = (
            "Raise draws, or pass min_ess=400: by so little, they only mix slowly"
            if max(high.values()) < _MILD_RHAT
            else "Raise warmup and draws; if it stays, look for an improper posterior, separate modes, or parameters "
            "that the data cannot tell apart"
        )
        finding = (
            f"{'Nested ' if nested else ''}R-hat is above {limit:.2f} for {worst(high, 3, -1)}, so the chains disagree"
        )
        yield explained("rhat", finding, advice, sorted(high, key=lambda which: -high[which]))
    elif heavy := heavy_tailed(elements):
        yield Problem(
            "heavy tail",
            f"The tail index is above 0.5 for {worst(heavy, 2, -1)}, so the tail seems too heavy for a mean or an sd",
            "Report quantiles, or the logarithm, or use a prior with a lighter tail",
        )
    if elements.draws < (1 if nested else 2 * MIN_DRAWS):
        yield Problem("unchecked", f"{elements.draws} draws a chain are too few to check R-hat or ESS", "Raise draws")
    elif nested and any(np.isnan(found.rhat) for found in measures.values()):
        yield Problem("unchecked", "Nested R-hat was not checked", "It needs ArviZ 1, and so Python 3.12 or later")
    sizes = {which: np.floor(np.fmin(found.ess_bulk, found.ess_tail)) for which, found in measures.items()}
    if low := {which: size for which, size in sizes.items() if size < _least_ess(elements)}:
        finding = f"The effective sample size (ESS) is low for {worst(low, 0, 1)}"
        if high and max(high.values()) >= _MILD_RHAT:
            yield Problem("ess", finding, "Mend the chains' disagreement first")
        else:
            advice = f"Raise draws, or pass min_ess={_MIN_ESS}"
            yield explained("ess", finding, advice, [] if high else sorted(low, key=low.__getitem__))


def _sampler_problems(elements: Elements, statistics: "Dataset") -> Iterator[Problem]:
    import arviz

    def column(name: str) -> np.ndarray:
        return statistics[name].values if name in statistics else np.zeros((elements.chains, elements.draws), bool)

    diverging, total = column("diverging"), elements.chains * elements.draws
    thinned_out = int(elements.posterior.attrs.get("unstored_divergences", 0))
    if diverging.any() or thinned_out:
        others = f", as did {thinned_out} transitions that thinning dropped" if thinned_out else ""
        yield Problem(
            "divergences",
            f"{diverging.sum()} of {total} draws ended in a divergence{others}{_gathering(elements, diverging)}",
            "The sampler may miss part of the posterior. "
            + (
                "Steps were already refined, so look for a place where the density is NaN, −inf or jumps, and let the "
                "prior's support keep the parameters from it"
                if elements.posterior.attrs.get("refined")
                else "Try NUTS(refine=True), which shortens steps where they are too long"
            ),
        )
    if (capped := column("reached_max_treedepth")).mean() > 0.01:
        yield Problem(
            "tree depth",
            f"{capped.sum()} of {total} trajectories were cut off at the maximum tree depth or length",
            "That slows mixing. Try a longer warmup or NUTS(max_depth=12), and check that the posterior is proper",
        )
    if "lp" in statistics and elements.draws >= 2 * MIN_DRAWS:
        still = (np.ptp(column("lp"), axis=1) == 0) & (column("acceptance_rate").mean(1) < 0.5)
        if still.any():
            yield Problem(
                "stuck", f"Chain {some(np.flatnonzero(still))} never moved", "Lengthen warmup, or lower step_size"
            )
    if "energy" in statistics and elements.draws >= 100:
        with np.errstate(all="ignore"):
            fractions = np.atleast_1d(arviz.bfmi(column("energy")))
        # Among many chains a few are low by chance.
        fraction = np.min(fractions) if elements.groups is None else np.median(fractions)
        if fraction < _MIN_ENERGY_FRACTION:
            yield Problem(
                "energy",
                f"The energy fraction (E-BFMI) is as low as {fraction:.2f}, so the tails are explored slowly",
                "Try priors with lighter tails, or another parameterisation",
            )


def _gathering(elements: Elements, diverging: np.ndarray) -> str:
    """The elements whose values at divergences are the least like their values elsewhere."""
    if not 1 <= diverging.sum() <= diverging.size / 2:
        return ""
    count = diverging.sum()
    # The share of all draws below the median divergent one. By chance it is ½ ± ½/√n.
    shares = elements.scores(
        lambda x: np.where(np.ptp(x, (0, 1)) > 0, (x < np.median(x[diverging], 0)).mean((0, 1)), 0.5)
    )
    order = np.argsort(-np.abs(shares - 0.5))[:3]
    order = order[np.abs(shares[order] - 0.5) > max(0.2, min(0.4, 1.5 / np.sqrt(count)) if count > 2 else 0.49)]
    places = [
        f"{elements.label(which)} is {'low' if shares[position] < 0.5 else 'high'} "
        f"(near {np.median(elements.values(which)[diverging]):.3g})"
        for position, which in zip(order, elements.pick(order), strict=True)
    ]
    return f"; they gather where {' and '.join(places)}" if places else ""
