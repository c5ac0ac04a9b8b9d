"""Choose the engine and the device of a fit by their price. One that turns out not to suit hands over to the next.

An engine is a way to sample. A price is the estimated seconds of a default fit, and an offer is an engine's price on
one placement, which is the devices and the precision of a run. A stored run is the one in the user's checkpoint.
"""

import itertools
from collections.abc import Callable

from ppl._api.engines import gibbs, hamiltonian, surrogate
from ppl._api.engines.completion import complete
from ppl._api.engines.identity import identity_of
from ppl._api.engines.request import Offer, Request, TryAgain
from ppl._fit.fit import Groups
from ppl._utils.memory import require_memory
from ppl.inference._placement import Placement
from ppl.inference._runtime.draws import FEWER_DRAWS, StoredDraws
from ppl.inference._runtime.engine import Engine, HandOver
from ppl.inference._runtime.runner import Runner

# The engines that may take the place of the Hamiltonian one, which suits every model. Each is given the request, a
# placement, and the Hamiltonian engine's price, so that one which cannot beat it need not look at the model.
ENGINES: list[Callable[[Request, Placement, float], Offer | None]] = [surrogate.offer, gibbs.offer]


def sampled(request: Request) -> Groups:
    """The groups of draws from the first offer whose engine finishes its run.

    An engine that raises `HandOver` is dropped on every placement, and its reason goes into the posterior's attributes.
    If that is a `TryAgain`, the engine that it builds is tried next.
    """
    saved = request.saved
    notes = saved.hand_overs if saved else {}  # the checkpoint's own dict, so that what is added here is saved too
    queue = _offers(request)
    while True:
        placement, offer = queue.pop(0)
        request.source.placement = placement
        engine = offer.build()
        if engine is None:
            continue
        try:
            with engine.resources:
                groups = complete(_runner(request, engine), request)
        except HandOver as reason:
            notes[f"{engine.name}_handed_over"] = str(reason)
            if saved:
                saved.abandon()
            queue = [each for each in queue if each[1].name != offer.name]
            if isinstance(reason, TryAgain):
                queue.insert(0, (placement, offer._replace(build=reason.build)))
        else:
            groups["posterior"].attrs.update(notes, seed=request.seed)
            return groups


def _offers(request: Request) -> list[tuple[Placement, Offer]]:
    """Every offer with its placement. A stored run's engine comes first, then one that was asked for, then by price."""
    placements = _placements(request)
    offers = [(placement, hamiltonian.offer(request, placement)) for placement in placements]
    to_beat = min(offer.seconds for _, offer in offers)
    for engine, placement in itertools.product(ENGINES, placements):
        if offer := engine(request, placement, to_beat):
            offers.append((placement, offer))

    def rank(offer: Offer) -> tuple[bool, bool, float]:
        return offer.name != request.resumed, not offer.is_asked_for, offer.seconds

    return sorted(offers, key=lambda each: rank(each[1]))


def _placements(request: Request) -> list[Placement]:
    """Where the run may go. A stored one stays on the kind of device that made it, if that is here."""
    choices = request.source.placements
    made_on = request.saved and request.saved.setting("device")
    return [placement for placement in choices if placement.platform == made_on] or choices


def _runner(request: Request, engine: Engine) -> Runner:
    """Start a run. Draws that would not fit, and a checkpoint of another run, are refused before it is compiled."""
    settings = request.settings
    source = request.source
    shapes = engine.target.record_shapes.values
    draws = StoredDraws(shapes, engine.statistics, settings.chains, settings.thin, settings.save_warmup)
    draws.warmup = settings.planned_warmup
    derived_bytes = 8 * settings.chains * (settings.draws // settings.thin) * source.derived_size(request.wanted)
    require_memory(draws.size(draws.warmup + settings.draws) + derived_bytes, "the draws", FEWER_DRAWS)
    settings.check_length()
    if request.saved:
        request.saved.claim(identity_of(request, engine), engine.target, source.placement.dtype)
    # On an executor a slow block is no sign of a stalled chain, since a cluster may be slow for reasons of its own.
    return Runner(engine, draws, reports_stalls=settings.executor is None)
