"""What a fit records of the model and the data that made it, so that it can tell when it meets others."""

import inspect
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ppl._decorator import Model
from ppl._fit.fit import SAMPLE, Groups, fitted_groups
from ppl._graph.recent import Recent
from ppl._labels import Labels, as_labels, categories, column_names, kind_of
from ppl._matching import arguments
from ppl._matching.consistency import candidate_orders, examine
from ppl._matching.probing import ROWS, VALUE, Axis, Probe, Signature, lined_up, signature
from ppl._matching.trials import Side, Verdict, row_counts
from ppl._model.frozen import Frozen
from ppl._model.layout import Layout

if TYPE_CHECKING:
    from xarray import Dataset

_ATTRIBUTE = "ppl_model"
_MAX_ARRAYS = 2000
_POINT_SIZE = 128  # how many elements of each parameter are kept
_verdicts: Recent[Verdict] = Recent(64)
Record = TypeVar("Record")


@dataclass
class Provenance:
    """A record, stored as JSON. A fit of format 2 has the first five alone, and one of format 1 none."""

    families: dict[str, str] = field(default_factory=dict)  # of each parameter and outcome
    carried: dict[str, list[str | None]] = field(default_factory=dict)  # what each axis of each parameter follows
    constants: dict[str, list[str | None]] = field(default_factory=dict)  # likewise, for data that had labels
    columns: dict[str, list[str]] = field(default_factory=dict)  # of each table, by its argument or its statement
    inputs: list[str] | None = None  # the fingerprints of the model's arrays, unless it has too many
    verdict: Verdict | None = None
    point: dict[str, list[float]] = field(default_factory=dict)  # the first elements of a draw
    signatures: dict[str, Signature] = field(default_factory=dict)  # of the sites at that point
    indexed: list[str] = field(default_factory=list)  # the dimensions that `index` declared
    dimensions: dict[str, str] = field(default_factory=dict)  # as `outline`
    categories: dict[str, tuple[list[Any], bool]] = field(default_factory=dict)  # that the body reads, and if ordered
    zones: dict[str, str] = field(default_factory=dict)  # of each column of times
    entries: list[str] = field(default_factory=list)  # of the dicts among the arguments, in their order
    rows: dict[str, tuple[int, str]] = field(default_factory=dict)  # each column's length and fingerprint, if need be

    @classmethod
    def of(cls, model: Model, layout: Layout, posterior: "Dataset") -> "Provenance":
        parameters, columns = layout.of_kind("param"), arguments.columns_of(model)
        tables = {f"the argument {name}": column_names(value) for name, value in arguments.variables(model).items()}
        tables |= {site.where: site.columns for site in layout.of_kind("data", "observe").values()}
        made = cls(
            families={name: family(site.distribution) for name, site in layout.of_kind("param", "observe").items()},
            carried={name: [None] * len(site.shape) for name, site in parameters.items()},
            constants={name: list(site.aligned) for name, site in layout.sites.items() if any(site.aligned)},
            columns={name: names for name, names in tables.items() if names},
            inputs=sorted(set(map(arguments.fingerprint, columns.values()))) if len(columns) <= _MAX_ARRAYS else None,
            dimensions={dim: outline(labels) for dim, labels in layout.dimensions.labels.items()},
            indexed=[dim for dim, each in layout.dimensions.items() if each.is_indexed and not each.is_declared],
            entries=[name for name in arguments.variables(model) if "[" in name][:_MAX_ARRAYS],
            zones={name: zone for name, column in columns.items() if (zone := arguments.zone_of(column)) is not None},
        )
        if all(name in posterior and posterior[name].size for name in parameters):  # or it cannot predict at all
            made._examine(model, layout, posterior)
        return made

    def _examine(self, model: Model, layout: Layout, posterior: "Dataset") -> None:
        parameters = {name: site for name, site in layout.of_kind("param").items() if not site.imputes}
        self.point = {name: posterior[name].values[0, -1].flat[:_POINT_SIZE].tolist() for name in parameters}
        data = layout.of_kind("data", "fixed", "constant")
        arrays = {name: site.value for name, site in data.items() if isinstance(site.value, np.ndarray)}
        dims = self.constants | {name: list(site.dims) for name, site in data.items() if site.dims}
        frozen = Frozen(layout.dimensions.labels, arrays, dims, self.columns, self.indexed)
        values = {name: self.value_at_point(name, site.shape) for name, site in parameters.items()}
        probe, columns = Probe(model._under(frozen=frozen), layout, values), arguments.columns_of(model)
        types = [(name, str(getattr(each, "dtype", "")), arguments.shape_of(each)) for name, each in columns.items()]
        key = arguments.identity(model), repr(types), repr([(name, site.shape) for name, site in layout.sites.items()])
        self.verdict = verdict = _verdicts.get(key, lambda: examine(probe, candidate_orders(layout)))
        self.carried |= verdict.follows
        self.signatures = signatures(probe, verdict)
        if verdict.failures and len(columns) <= _MAX_ARRAYS:
            sizes = {name: arguments.shape_of(each)[0] for name, each in arguments.columns_and_labels(model).items()}
            sizes = {name: size for name, size in sizes.items() if size in row_counts(layout)}
            self.rows = {n: (sizes[n], each) for n, each in arguments.leading_fingerprints(model, sizes).items()}
        for name in (name for name in verdict.typed if name in columns and categories(columns[name]) is not None):
            listed = as_labels(categories(columns[name]), name)
            plain = listed.tolist() if kind_of(listed) == "numbers" else list(map(str, listed))
            self.categories[name] = plain, bool(getattr(columns[name].dtype, "ordered", True))

    def value_at_point(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A value like one of the posterior's, at which the model's numbers are of their usual sizes."""
        kept, places = np.array(self.point[name]), np.arange(math.prod(shape))
        return lined_up(kept, [Axis(ROWS, len(kept), np.where(places < len(kept), places, -1))]).reshape(shape)

    def frozen(self, groups: Groups) -> Frozen:
        fitted = fitted_groups(groups)
        labelled = [*reversed(fitted.values()), groups.get("posterior", groups.get("prior"))]
        labels = {str(dim): index for group in labelled if group for dim, index in group.indexes.items()}
        data: Mapping[Any, Any] = fitted.get("constant_data", {})
        named = {name: list(array.dims) for name, array in data.items() if f"{name}_dim_0" not in array.dims}
        arrays = {name: array.values for name, array in data.items()}
        labels = {dim: index for dim, index in labels.items() if dim not in SAMPLE}
        return Frozen(labels, arrays, self.constants | named, self.columns, self.indexed)

    def has_arrays_of(self, model: Model, names: Collection[str] | None = None) -> bool:
        """Whether each array that a model is passed, or each of these arguments, is one that was fitted."""
        columns = arguments.columns_of(model)
        chosen = [each for name, each in columns.items() if names is None or name.startswith(tuple(names))]
        return self.inputs is not None and set(map(arguments.fingerprint, chosen)) <= set(self.inputs)

    def has_first_rows_of(self, model: Model) -> bool:
        """Whether each column that was fitted starts as it did. The body need not read it, as a trend does no date."""
        found = arguments.leading_fingerprints(model, {name: size for name, (size, _) in self.rows.items()})
        return all(each == self.rows[name][1] for name, each in found.items())

    def has_other(self, model: Model, side: Side, verdict: Verdict) -> bool:
        """Whether the arguments of a side are others than were fitted. Those that have rows too go by their length."""
        shapes = {name: arguments.shape_of(value) for name, value in arguments.variables(model).items()}
        lengths = {
            shapes[name][axis] for name, axes in side.members.items() for axis in axes if shapes.get(name, ())[axis:]
        }
        own = [name for name in side.members if not any(name in members for members in verdict.rows)]
        return bool(lengths - {side.size}) or (self.inputs is not None and not self.has_arrays_of(model, own))

    @classmethod
    def read(cls, posterior: "Dataset | None") -> "Provenance":
        stored = json.loads("{}" if posterior is None else posterior.attrs.get(_ATTRIBUTE, "{}"))
        for name in stored.get("own", ()):  # format 2 lists the discrete parameters that have a value for each row
            stored["carried"][name][:1] = [dim or ROWS for dim in stored["carried"][name][:1]]
        if verdict := stored.get("verdict"):
            stored["verdict"] = _made(Verdict, verdict | {"sides": [_made(Side, side) for side in verdict["sides"]]})
        return _made(cls, stored)

    def write(self, posterior: "Dataset") -> None:
        posterior.attrs[_ATTRIBUTE] = json.dumps(asdict(self), separators=(",", ":"))


def _made(kind: type[Record], stored: Mapping[str, Any]) -> Record:
    """A later release may add keys."""
    known = inspect.signature(kind).parameters
    return kind(**{name: value for name, value in stored.items() if name in known})


def family(distribution: str) -> str:
    return distribution.partition("(")[0]


def outline(labels: Labels) -> str:
    """Enough to show that a fit was cut or sorted along a dimension."""
    return arguments.fingerprint([str(label) for label in labels[:: 1 + len(labels) // 16]] + [str(len(labels))])


def signatures(probe: Probe, verdict: Verdict) -> dict[str, Signature]:
    """The signatures of every site but the parameters that no other data can lengthen."""
    sites = probe.layout.sites
    growing = [name for name in probe.values if sites[name].dims or sites[name].time_axis or name in verdict.follows]
    keys = [key for key in probe.keys(growing) if not key.endswith(VALUE)]
    return {key: signature(arrays) for key, arrays in probe(keys).items()}
