"""The values that a fit kept for `constant`, and what becomes of them when a dimension's labels are others."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from ppl._errors import ModelError, some, warn
from ppl._modeling.layout import Layout
from ppl._results.fit import Groups, fitted_data
from ppl._results.provenance import Provenance


@dataclass(frozen=True)
class KeptConstants:
    values: Mapping[str, np.ndarray]
    where: str
    _used: set[str] = field(default_factory=set)  # those with an axis that the body has asked for

    @classmethod
    def of(cls, groups: Groups, where: str) -> "KeptConstants":
        return cls(fitted_data(groups)[1], where)

    def __call__(self, name: str) -> np.ndarray:
        if name not in self.values:
            raise ModelError(
                f'{self.where}: the fit keeps no constant("{name}"), so that part of the model was not fitted, as with '
                "the spline or process of a new group; fit this model, and keep its constant_data"
            )
        if self.values[name].ndim:
            self._used.add(f'constant("{name}")')
        return self.values[name]

    @contextmanager
    def lacking_new_levels(self, may_be_new: bool) -> Iterator[None]:
        """Explains a lookup past the end of a constant, which fails in the body's own NumPy."""
        try:
            yield
        except IndexError as error:
            if not (may_be_new and self._used and "out of bounds" in str(error)):
                raise
            raise ModelError(
                f"{self.where}: {error}. If {some(sorted(self._used))} has an entry for each group, the fit keeps none "
                "for a new one; pass such values through ppl.data with that group's dims="
            ) from error

    def moved(
        self,
        layout: Layout,
        provenance: Provenance | None,
        sources: Mapping[str, np.ndarray],
        counts: Mapping[str, int],
    ) -> "KeptConstants | None":
        """In the order of the dimensions that they follow, or None if they are. The rest is as in `Matched`.

        One moves only if the body's own value has moved with the dimension. Otherwise what it is paired with cannot be
        told, since that happens in NumPy. Nor will some of the labels do, as the body may take it as a whole.
        """
        displaced = [dim for dim, at in sources.items() if (at != np.arange(len(at)))[: counts[dim]].any()]
        rows = {site.dims[0] for site in layout.of_kind("observe").values() if site.dims}
        groups = [dim for dim in displaced if dim not in rows or layout.dimensions[dim].is_indexed]
        followed, found = provenance.constants if provenance else {}, dict[str, np.ndarray]()
        remedy = "declare every fitted label with ppl.dim, in the fitted order"
        for name, site in layout.of_kind("constant").items():
            if name.rpartition(".")[0] in layout.sites:  # a spline's or a process's own
                continue
            for axis, (size, own_size) in enumerate(zip(site.shape, site.own_shape, strict=False)):
                dim = followed[name][axis] if name in followed else None
                if dim in displaced:
                    own = layout.dimensions.places(site.indexes[axis] if site.indexes else None, dim)
                    if not all(np.array_equal(each, np.arange(size)) for each in (own, np.sort(sources[dim]))):
                        raise ModelError(
                            f'{self.where}: {site.where} has an entry for each fitted "{dim}", whose labels are not in '
                            f"their fitted places; {remedy}, or pass it as a NumPy array if it is to be kept whole"
                        )
                    found[name] = found.get(name, site.value).take(sources[dim], axis)
                elif not dim and (alike := [d for d in groups if (counts[d], len(sources[d])) == (size, own_size)]):
                    warn(
                        f'{self.where}: {site.where} may have an entry for each "{alike[0]}", whose labels are not '
                        f"in their fitted places, and it is kept as it was fitted; if so, {remedy}"
                    )
        return KeptConstants({**self.values, **found}, self.where) if found else None
