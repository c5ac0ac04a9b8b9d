"""Find the ridges: a few long, thin directions among thousands, which the draws are too few to show.

In a hierarchy, a ridge is where a parent rises as its whole batch of effects falls. The parent is a *hub*: a
coordinate that is far stiffer alone than its spread suggests. Its column of the Hessian is the pattern of that batch.
So the ridges lie in the span of the hubs and their products with the Hessian, each of which is a difference of
gradients.
"""

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, spacing_of

HUBS = 24  # at most, which leaves a low-rank metric some room for other directions
_PRODUCTS = 2  # with the Hessian: the second reaches the effects that are nested in a hub's own
_POINTS = 4  # the Hessian is averaged over so many chains, which are all of a default run
# A hub's gradient has at least this variance in the units of the scales, where a coordinate that stands alone has 1.
# The others then explain 60% of its own variance.
_STIFF = 1.6
_MAX_NUMBERS = 2**24  # of the positions in one call, which then take 128 MB


def ridge_span(evaluate: Evaluate, points: Point, scale: np.ndarray, g: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rows that span the ridges: a unit vector for each hub, and the hubs' products with the Hessian.

    `g` is the gradients by chain, draw and coordinate. Both `g` and the rows are in the units of `scale`. There are no
    rows if no coordinate is a hub.
    """
    chains, draws, dim = g.shape
    stiffness = g.var((0, 1))
    # A hub adds three directions, and it takes about ten draws to fit those.
    hub_count = min(HUBS, chains * draws // 10, _MAX_NUMBERS // (_POINTS * dim), np.sum(stiffness > _STIFF))
    hubs = np.zeros((hub_count, dim))
    hubs[np.arange(hub_count), np.argsort(-stiffness)[:hub_count]] = 1
    position = points.position[:_POINTS, None]
    scale = scale[:_POINTS, None]
    spacing = 10 * spacing_of(dtype)
    gradient = evaluate(position).gradient
    if not hub_count:
        return hubs
    span = [hubs]
    for _ in range(_PRODUCTS):
        moved = evaluate(position + spacing * scale * span[-1])
        products = np.mean((gradient - moved.gradient) * scale, 0) / spacing
        if not np.isfinite(products).all():
            break
        basis = np.linalg.qr(np.concatenate([*span, products]).T).Q
        span.append(basis.T[-hub_count:])  # the part of the products that is new
    return np.concatenate(span)
