"""What a fit records of the model and the data that made it, so that it can tell when it meets others."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl import _arrays as arrays
from ppl._modeling.carrying import carried_dimensions
from ppl._modeling.layout import Layout
from ppl._modeling.model import Model

if TYPE_CHECKING:
    from xarray import Dataset

_ATTRIBUTE = "ppl_model"
_SAMPLED = 2**15  # how many elements of an array its fingerprint covers
_MAX_ARRAYS = 2000


@dataclass(frozen=True)
class Provenance:
    """Its fields are stored by name, as JSON."""

    families: dict[str, str]  # of each parameter and outcome
    carried: dict[str, list[str | None]]  # for each axis of each parameter, its labelled dimension
    columns: dict[str, list[str]]  # of each table, by the argument or the site that held it
    inputs: list[str] | None  # the fingerprints of the model's arrays, unless it has too many
    own: Sequence[str] = ()  # the discrete parameters that have a value for each row
    constants: dict[str, list[str | None]] = field(default_factory=dict)  # as `carried`, for those that had labels

    @classmethod
    def of(cls, model: Model, layout: Layout) -> "Provenance":
        prints = input_shapes(model, layout)
        return cls(
            families={name: family(site.distribution) for name, site in layout.of_kind("param", "observe").items()},
            carried=carried_dimensions(model._interpret, layout),
            columns=table_columns(model, layout),
            inputs=sorted(prints) if len(prints) <= _MAX_ARRAYS else None,
            own=layout.plan.own if layout.summed else (),
            constants={
                name: list(map(layout.dimensions.alike, site.indexes))
                for name, site in layout.of_kind("constant").items()
                if site.indexes
            },
        )

    @classmethod
    def read(cls, posterior: "Dataset") -> "Provenance | None":
        """None for a fit of format 1, or one from elsewhere."""
        return cls(**json.loads(posterior.attrs[_ATTRIBUTE])) if _ATTRIBUTE in posterior.attrs else None

    def write(self, posterior: "Dataset") -> None:
        posterior.attrs[_ATTRIBUTE] = json.dumps(asdict(self))


def family(distribution: str) -> str:
    return distribution.partition("(")[0]


def _arguments(model: Model) -> dict[str, Any]:
    found: dict[str, Any] = {}
    model._with_arguments(found.setdefault)
    return found


def table_columns(model: Model, layout: Layout) -> dict[str, list[str]]:
    tables = {f"the argument {name}": arrays.column_names(value) for name, value in _arguments(model).items()}
    tables |= {site.where: site.columns for site in layout.sites.values()}
    return {name: columns for name, columns in tables.items() if columns}


def fingerprint(array: np.ndarray) -> str:
    """The same for the same numbers, whatever their type."""
    sampled = array.flat[:: 1 + array.size // _SAMPLED]
    with np.errstate(over="ignore", invalid="ignore"):
        # The differences tell apart large numbers, such as times, that single precision does not.
        values = sampled.astype(float) if array.dtype.kind in "biuf" else np.array([repr(i) for i in sampled.tolist()])
        parts = [values] if values.dtype.kind == "U" else [values.astype("f"), np.round(np.diff(values)).astype("f")]
    return arrays.digest([array.shape, *(part + 0 if part.dtype.kind == "f" else part for part in parts)])[:10]


def input_shapes(model: Model, layout: Layout) -> dict[str, tuple[int, ...]]:
    """By fingerprint, the shape of each array that the model was handed or that its graph holds."""
    found = [site.value for site in layout.of_kind("data").values()]
    for value in _arguments(model).values():
        names = getattr(value, "columns", None)
        with contextlib.suppress(ValueError, TypeError, KeyError):  # an argument can be anything
            parts = [value] if names is None else [value[name] for name in names]
            found += [
                np.asarray(part) for part in parts if isinstance(part, list | tuple) or hasattr(part, "__array__")
            ]
    if not layout.of_kind("fixed") and layout.is_traceable:  # or else they are not made from the data alone
        found += [array for array in map(np.asarray, layout.graph.constants.values()) if array.dtype != bool]
    return {fingerprint(array): array.shape for array in found if array.ndim}
