"""What may be wrong with a fit, and what to try.

An *element* is one scalar of a variable. A *screen* is a quick estimate of R-hat and ESS that clears the elements which
are well within the limits (`convergence.py`).
"""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ppl._diagnostics.causes import cause_of
from ppl._diagnostics.convergence import MIN_DRAWS, Element, Elements, Measures
from ppl._diagnostics.tails import heavy_tailed
from ppl._fit.fit import SAMPLE, Fit, groups_of
from ppl._fit.replaying import count_draws
from ppl._trees import Selection, selected
from ppl._utils.errors import printable, some
from ppl._utils.warnings import leaving_filters_as_found

if TYPE_CHECKING:
    from xarray import Dataset

# Vehtari et al. (2021) advise an ESS of 100 for each chain. More than four chains need no more than four do.
_MIN_ESS_PER_CHAIN = 100
_MIN_ESS = 400
_MIN_ENERGY_FRACTION = 0.3  # as Betancourt (2016) advises
_MIN_ENERGY_DRAWS = 100  # with fewer, a sound chain's energy fraction is too noisy to judge
_MILD_RHAT = 1.05  # the older, looser limit: below it the chains overlap, and more draws will do
_MAX_CAPPED_SHARE = 0.01  # a judgement: the share of trajectories that may be cut short with no warning
_NAMED = 4  # the elements that one line of a warning has room for


@dataclass(frozen=True)
class Problem:
    """One doubt about a fit."""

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
def diagnose(fit: Fit, *, var_names: Selection = None) -> Diagnosis:
    """Check every element of a fit for divergences, R-hat, sample size, tree depth and energy.

    Args:
        fit: from `sample`, `approximate` or `load`.
        var_names: the only variables whose R-hat, sample size and tails count, as for a model with symmetries.
            The other checks, such as that of divergences, are of the whole fit.

    Returns:
        A report with `ok`, `summary` and `problems`, each of which has `kind`, `finding` and `advice`.

    Example:
        >>> fit = ppl.sample(coin([1, 0, 1]), seed=1, progress=False)
        >>> ppl.diagnose(fit)
        Checked 1 values in 4 chains of 1000 draws: no problems found.
    """
    groups = groups_of(fit, "diagnose", needs="posterior")
    posterior = groups["posterior"]
    is_interrupted_in_warmup = posterior.attrs.get("partial") and posterior.sizes.get("draw") == 0
    if not is_interrupted_in_warmup:
        count_draws(posterior)  # which refuses a fit that has none
    judged = Elements(judged_part(posterior, var_names))
    problems = tuple(_problems(posterior, groups.get("sample_stats"), judged, list(judged)))
    found = {0: "no problems found", 1: "1 problem"}.get(len(problems), f"{len(problems)} problems")
    summary = f"Checked {judged.count} values in {judged.chains} chains of {judged.draws} draws: {found}."
    if moved := _rescued_chains(posterior, negligible=True):
        summary += f" Warm-up restarted chain {moved} from another chain, out of a mode of negligible mass."
    return Diagnosis(problems, summary)


def suspected_problems(fit: Fit, var_names: Selection = None) -> Iterator[str]:
    """The warnings of a new fit: those of `diagnose`, but with R-hat and ESS only where the screen has doubts."""
    groups = groups_of(fit, "sample")
    judged = Elements(judged_part(groups["posterior"], var_names))
    suspects, is_cut = judged.screened(_least_ess(judged))
    for problem in _problems(groups["posterior"], groups["sample_stats"], judged, suspects):
        may_have_more = is_cut and problem.kind in ("rhat", "ess")
        yield f"{problem} There may be more; ppl.diagnose(fit) lists all." if may_have_more else str(problem)


def judged_part(posterior: "Dataset", var_names: Selection) -> "Dataset":
    """The variables whose convergence counts."""
    if var_names is None:
        return posterior
    return posterior[selected(var_names, list(map(str, posterior.data_vars)), "diagnose: var_names")]


def approximation_problem(posterior: "Dataset") -> Problem | None:
    """The doubt that `approximate` noted about its draws, if it had any."""
    doubt = json.loads(posterior.attrs.get("doubt", "null"))
    return Problem("approximation", f"The approximation is poor: {doubt}", "Use ppl.sample") if doubt else None


def _rescued_chains(posterior: "Dataset", *, negligible: bool) -> str:
    """As text, the chains that warm-up restarted; empty if there are none.

    `negligible` picks those that left a region shown to have negligible mass, or else all the others.
    """
    moves = json.loads(posterior.attrs.get("rescues", "[]"))
    return some(sorted({move["chain"] for move in moves if move["negligible"] == negligible}))


def _least_ess(elements: Elements) -> int:
    return min(_MIN_ESS, _MIN_ESS_PER_CHAIN * elements.chains)


def _problems(
    posterior: "Dataset", statistics: "Dataset | None", judged: Elements, measured: list[Element]
) -> Iterator[Problem]:
    """Every problem of a fit.

    `judged` has the elements whose convergence counts. R-hat and ESS are computed only for those in `measured`.
    """
    yield from _noted_problems(posterior)
    if not judged.draws:
        return
    if "pareto_k" in posterior.attrs:  # an approximation's draws are no chain, so there is no mixing to check
        measured = []
        statistics = None
    all_elements = Elements(posterior)
    log_densities = None
    if statistics is not None:
        statistics = statistics.transpose(*SAMPLE, ...)
        log_densities = statistics["lp"].values if "lp" in statistics else None
        yield from _sampler_problems(all_elements, statistics)
    is_broken = all_elements.scores(lambda draws: ~np.isfinite(draws).all((0, 1)))
    if broken := all_elements.pick(np.flatnonzero(is_broken)):
        yield Problem(
            "not finite",
            f"Some draws of {some(dict.fromkeys(which.variable for which in broken))} are NaN or infinite",
            "Look for an overflow, an improper prior, or a function outside its domain",
        )
    yield from _Mixing(judged, measured, log_densities).problems()


def _noted_problems(posterior: "Dataset") -> Iterator[Problem]:
    """The problems that the run itself noted in the posterior's attributes."""
    notes = posterior.attrs
    if notes.get("partial"):
        yield Problem(
            "partial",
            f"The run was interrupted, so the fit is partial: {posterior.sizes['draw']} draws a chain",
            "Run it again for the rest; with checkpoint= it goes on from here",
        )
    if problem := approximation_problem(posterior):
        yield problem
    for message in json.loads(notes.get("failed_checks", "[]")):
        finding, _, advice = message.rstrip(".").partition("; ")
        yield Problem("check", finding, advice[:1].upper() + advice[1:] or "Look at the model's ppl.check")
    if moved := _rescued_chains(posterior, negligible=False):
        yield Problem(
            "rescue",
            f"Warm-up restarted chain {moved} from another chain, out of a region of far lower density whose mass "
            "could not be measured",
            "R-hat cannot see a mode that was there. If there may be several, start chains in each with init=, "
            "which are never moved",
        )
    if lost := json.loads(notes.get("lost_mode", "{}")):
        yield Problem(
            "lost mode",
            f"In warm-up chain {lost['chain']} left a separate mode, with about {lost['share']:.0%} of the mass by "
            "its curvature, and no draw lies in it",
            "Remove a symmetry with Ordered, or a spurious mode with a firmer prior; or fit each mode apart",
        )
    if far := notes.get("far_from_prior"):
        yield Problem(
            "prior conflict",
            f"The posterior of {far} lies far outside its own prior, so a mode with more mass may lie nearer to the "
            "prior, where no chain went",
            "Put the prior on the scale of the data; or if it is meant, try init= at its centre, and compare lp",
        )


class _Mixing:
    """The problems that R-hat, the sample sizes and the tails of some elements show."""

    def __init__(self, elements: Elements, measured: list[Element], log_densities: np.ndarray | None) -> None:
        self._elements = elements
        self._log_densities = log_densities
        self._is_nested = elements.superchains is not None
        self._measures: dict[Element, Measures] = {}
        for which in measured:
            if found := elements.measure(which):
                self._measures[which] = found
        self._high_rhats = {which: each.rhat for which, each in self._measures.items() if each.rhat > each.rhat_limit}
        self._is_mild = all(rhat < _MILD_RHAT for rhat in self._high_rhats.values())

    def problems(self) -> Iterator[Problem]:
        if self._high_rhats:
            yield self._disagreement()
        elif heavy := heavy_tailed(self._elements):
            listed = self._listed(heavy, _highest_first(heavy), digits=2)
            yield Problem(
                "heavy tail",
                f"The tail index is above 0.5 for {listed}, so the tail seems too heavy for a mean or an sd",
                "Report quantiles, or the logarithm, or use a prior with a lighter tail",
            )
        draws = self._elements.draws
        if not self._is_nested and draws < 2 * MIN_DRAWS:
            yield Problem("unchecked", f"{draws} draws a chain are too few to check R-hat or ESS", "Raise draws")
        if self._is_nested and any(np.isnan(each.rhat) for each in self._measures.values()):
            yield Problem("unchecked", "Nested R-hat was not checked", "It needs ArviZ 1, and so Python 3.12 or later")
        sizes = {which: np.floor(np.fmin(each.ess_bulk, each.ess_tail)) for which, each in self._measures.items()}
        if low := {which: size for which, size in sizes.items() if size < _least_ess(self._elements)}:
            yield self._small_samples(low)

    def _disagreement(self) -> Problem:
        worst = _highest_first(self._high_rhats)
        limit = min(self._measures[which].rhat_limit for which in worst)
        statistic = "Nested R-hat" if self._is_nested else "R-hat"
        listed = self._listed(self._high_rhats, worst, digits=3)
        if self._is_mild:
            advice = f"Raise draws, or pass min_ess={_MIN_ESS}: by so little, they only mix slowly"
        else:
            advice = (
                "Raise warmup and draws; if it stays, look for an improper posterior, separate modes, or parameters "
                "that the data cannot tell apart"
            )
        finding = f"{statistic} is above {limit:.2f} for {listed}, so the chains disagree"
        return self._with_cause(Problem("rhat", finding, advice), worst)

    def _small_samples(self, sizes: dict[Element, float]) -> Problem:
        worst = sorted(sizes, key=sizes.__getitem__)
        finding = f"The effective sample size (ESS) is low for {self._listed(sizes, worst, digits=0)}"
        if not self._is_mild:
            return Problem("ess", finding, "Mend the chains' disagreement first")
        problem = Problem("ess", finding, f"Raise draws, or pass min_ess={_MIN_ESS}")
        return problem if self._high_rhats else self._with_cause(problem, worst)

    def _with_cause(self, problem: Problem, worst: list[Element]) -> Problem:
        """The problem with the cause that the draws show, and that cause's advice, if they show one."""
        cause = cause_of(self._elements, worst, self._log_densities)
        return Problem(problem.kind, f"{problem.finding}; {cause.finding}", cause.advice) if cause else problem

    def _listed(self, values: dict[Element, float], worst: list[Element], digits: int) -> str:
        return some((f"{self._elements.label(which)} ({values[which]:.{digits}f})" for which in worst), _NAMED)


def _highest_first(values: dict[Element, float]) -> list[Element]:
    return sorted(values, key=lambda which: -values[which])


def _sampler_problems(elements: Elements, statistics: "Dataset") -> Iterator[Problem]:
    """The problems that the sampler's own statistics show. A sampler need not keep every one of those."""
    import arviz

    def statistic(name: str) -> np.ndarray:
        return statistics[name].values if name in statistics else np.zeros((elements.chains, elements.draws), bool)

    if problem := _divergences(elements, statistic("diverging")):
        yield problem
    capped = statistic("reached_max_treedepth")
    if capped.mean() > _MAX_CAPPED_SHARE:
        yield Problem(
            "tree depth",
            f"{capped.sum()} of {capped.size} trajectories were cut off at the maximum tree depth or length",
            "That slows mixing. Try a longer warmup or NUTS(max_depth=12), and check that the posterior is proper",
        )
    if "lp" in statistics and elements.draws >= 2 * MIN_DRAWS:
        # On a flat density lp is constant too, but there most proposals are accepted.
        has_constant_lp = np.ptp(statistic("lp"), axis=1) == 0
        is_stuck = has_constant_lp & (statistic("acceptance_rate").mean(1) < 0.5)
        if is_stuck.any():
            chains = some(elements.chain_labels(np.flatnonzero(is_stuck)))
            yield Problem("stuck", f"Chain {chains} never moved", "Lengthen warmup, or lower step_size")
    if "energy" in statistics and elements.draws >= _MIN_ENERGY_DRAWS:
        with np.errstate(all="ignore"):
            fractions = np.atleast_1d(arviz.bfmi(statistic("energy")))
        # Among many chains a few are low by chance.
        fraction = np.min(fractions) if elements.superchains is None else np.median(fractions)
        if fraction < _MIN_ENERGY_FRACTION:
            yield Problem(
                "energy",
                f"The energy fraction (E-BFMI) is as low as {fraction:.2f}, so the tails are explored slowly",
                "Try priors with lighter tails, or another parameterisation",
            )


def _divergences(elements: Elements, diverging: np.ndarray) -> Problem | None:
    """The problem of divergences, if any transition after warm-up diverged, stored or not."""
    notes = elements.posterior.attrs
    thinned_out = int(notes.get("unstored_divergences", 0))
    if not diverging.any() and not thinned_out:
        return None
    finding = f"{diverging.sum()} of {diverging.size} draws ended in a divergence"
    if thinned_out:
        finding += f", as did {thinned_out} transitions that thinning dropped"
    if places := _where_divergences_gather(elements, diverging):
        finding += f"; they gather where {' and '.join(places)}"
    if notes.get("refined"):
        remedy = (
            "Steps were already refined, so look for a place where the density is NaN, −inf or jumps, and let the "
            "prior's support keep the parameters from it"
        )
    else:
        remedy = "Try NUTS(refine=True), which shortens steps where they are too long"
    return Problem("divergences", finding, f"The sampler may miss part of the posterior. {remedy}")


def _where_divergences_gather(elements: Elements, diverging: np.ndarray) -> list[str]:
    """A phrase for each of up to three elements whose values at divergences are least like their values elsewhere."""
    count = diverging.sum()
    if not 1 <= count <= diverging.size / 2:
        return []

    def share_below(draws: np.ndarray) -> np.ndarray:
        """The share of all the draws that lie below the median divergent one, or ½ for a constant."""
        divergent = draws[diverging]
        median = np.median(divergent, 0)
        share = (draws < median).mean((0, 1))
        return np.where(np.ptp(draws, (0, 1)) > 0, share, 0.5)

    # By chance a share is ½ ± ½/√count, and it must lie three such errors from ½. A distance under 0.2 is not worth a
    # mention, and one over 0.4 could hardly be reached. One or two divergences tell something only at the very edge.
    least_distance = np.clip(1.5 / np.sqrt(count), 0.2, 0.4) if count > 2 else 0.49
    shares = elements.scores(share_below)
    distances = np.abs(shares - 0.5)
    farthest = [position for position in np.argsort(-distances)[:3] if distances[position] > least_distance]
    places = []
    for position, which in zip(farthest, elements.pick(farthest), strict=True):
        side = "low" if shares[position] < 0.5 else "high"
        places.append(f"{elements.label(which)} is {side} (near {np.median(elements.values(which)[diverging]):.3g})")
    return places
