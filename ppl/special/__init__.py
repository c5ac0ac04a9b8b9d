"""Special functions that stay right in the tails, with derivatives that stay right at the edges."""

from ppl.special._elementary import log1mexp, xlog1py, xlogy
from ppl.special._gamma import log_beta
from ppl.special._logsumexp import logsumexp, segment_logsumexp
from ppl.special._normal import log_ndtr, ndtr

__all__ = ["log1mexp", "log_beta", "log_ndtr", "logsumexp", "ndtr", "segment_logsumexp", "xlog1py", "xlogy"]
