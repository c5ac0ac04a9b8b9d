"""The values that a fit kept for `constant`, and what becomes of them when a dimension's labels are others."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppl._errors import ModelError, warn
from ppl._modeling.layout import Layout
from ppl._results.fit import Groups, fitted_data


@dataclass(frozen=True)
class KeptConstants:
    values: Mapping[str, np.ndarray]
    where: str

    @classmethod
    def of(cls, groups: Groups, where: str) -> "KeptConstants":
        return cls(fitted_data(groups)[1], where)

    def __call__(self, name: str) -> np.ndarray:
        if name not in self.values:
            raise ModelError(
                f'{self.where}: the fit keeps no constant("{name}"); fit this model, and keep its constant_data'
            )
        return self.values[name]

    def moved(
        self,
        layout: Layout,
        followed: Mapping[str, list[str | None]],
        sources: Mapping[str, np.ndarray],
        counts: Mapping[str, int],
    ) -> "KeptConstants | None":
        """In the order of the dimensions that they follow, or None if they are. The rest is as in `Matched`.

        Some of the labels will not do: the body may take a constant as a whole, in NumPy, where that cannot be seen.
        """
        displaced = [dim for dim, at in sources.items() if (at != np.arange(len(at)))[: counts[dim]].any()]
        rows = {site.dims[0] for site in layout.of_kind("observe").values() if site.dims}
        groups = [dim for dim in displaced if dim not in rows or layout.dimensions[dim].is_indexed]
        found: dict[str, np.ndarray] = {}
        for name, site in layout.of_kind("constant").items():
            for axis, (size, own_size) in enumerate(zip(site.shape, site.own_shape, strict=False)):
                dim = followed[name][axis] if name in followed else None
                remedy = "declare every fitted label with ppl.dim, in the fitted order"
                if dim in displaced and np.array_equal(np.sort(sources[dim]), np.arange(size)):
                    found[name] = found.get(name, site.value).take(sources[dim], axis)
                elif dim in displaced:
                    raise ModelError(
                        f'{self.where}: {site.where} has an entry for each fitted "{dim}", but these are other labels; '
                        f"{remedy}, or pass it as a NumPy array if it is to be kept whole"
                    )
                elif not dim and (alike := [d for d in groups if (counts[d], len(sources[d])) == (size, own_size)]):
                    warn(
                        f'{self.where}: {site.where} may have an entry for each "{alike[0]}", whose labels are not '
                        f"in their fitted places, and it is kept as it was fitted; if so, {remedy}"
                    )
        return KeptConstants({**self.values, **found}, self.where) if found else None
