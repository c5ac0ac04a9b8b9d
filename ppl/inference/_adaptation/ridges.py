"""Find the few long, thin directions among thousands, which are too few for the draws' own covariance to show.

In a hierarchy they are where a parent rises as its whole batch of effects falls. The parent is a hub: a coordinate that
is far stiffer alone than its spread suggests. Its column of the Hessian is the pattern of that batch. So the ridges lie
in the span of the hubs and their products with the Hessian, each of which is a difference of gradients.
"""

import numpy as np

from ppl._target import Point
from ppl.inference._curvature import Evaluate, spacing_of

HUBS, _PRODUCTS, _POINTS = 24, 2, 4
_STIFF = 1.6  # the variance of a gradient, in the units of the scales, where 1 is a coordinate that stands alone
_MAX_NUMBERS = 2**24


def ridge_span(evaluate: Evaluate, points: Point, scale: np.ndarray, g: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rows in the units of the scales, as are `g`, the gradients by chain and draw."""
    position, scale, spacing = points.position[:_POINTS, None], scale[:_POINTS, None], 10 * spacing_of(dtype)
    dim, stiffness = g.shape[-1], g.var((0, 1))
    count = min(HUBS, g.size // dim // 10, _MAX_NUMBERS // (_POINTS * dim), np.sum(stiffness > _STIFF))
    span = [np.zeros((count, dim))]
    span[0][np.arange(count), np.argsort(-stiffness)[:count]] = 1
    slopes = evaluate(position).gradient
    if count:
        for _ in range(_PRODUCTS):
            products = np.mean((slopes - evaluate(position + spacing * scale * span[-1]).gradient) * scale, 0) / spacing
            if not np.isfinite(products).all():
                break
            span.append(np.linalg.qr(np.concatenate([*span, products]).T)[0].T[-count:])
    return np.concatenate(span)
