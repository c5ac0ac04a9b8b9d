"""What a fit records of the model and the data that made it, so that it can tell when it meets others.

The record is JSON, in an attribute of the posterior, and its *format* is its version. `ppl._matching.recording` makes
it.

Its *verdict* comes from the test of rows, which runs the model's function, or *body*, again on some of the rows. Rows
are *apart* if each comes out as it does among all, and *in order* if each depends on earlier ones alone. A *probe* is
one such run, and its *keys* name the arrays that are compared. A *signature* is a short summary of those arrays, by
which an edit to the model shows. An axis *follows* the dimension, or the rows, that it has an entry for.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from ppl._fit.fit import CONSTANT, SAMPLE, Groups, fitted_arrays, fitted_groups
from ppl._language.frozen import Frozen, Order
from ppl._utils.labels import Labels, of_coordinate

if TYPE_CHECKING:
    from xarray import Dataset

_ATTRIBUTE = "ppl_model"
ROWS = "/rows"  # what an axis follows if it has an entry for each unlabelled row; no dimension has such a name
FIRST = "/first"  # what an axis follows if the body sizes it by the largest code; a shorter one has the first entries

# Why a site's rows are not apart. Each cause but the first means that they are not in order either.
#   in order: a row depends on earlier ones        changes: on later ones, or on all
#   raises: the body fails on some of the rows     untold: no argument has the site's rows
#   levels: it depends on which levels a dimension has
Cause: TypeAlias = Literal["in order", "changes", "raises", "untold", "levels"]
Causes: TypeAlias = dict[str, Cause]  # by key of a probe
Members: TypeAlias = dict[str, list[int]]  # some arguments, and the axes of each that run over the same things
Signature: TypeAlias = list[tuple[Sequence[int], float, float]]  # of each array: shape, weighted sum, tolerance
Json: TypeAlias = Any  # what `json.loads` gives


@dataclass
class Extent:
    """The arguments that run along one axis of the outcomes, and the verdict on taking only some of their entries."""

    members: Members
    size: int
    is_rows: bool = True  # or it is a later axis, such as the times of a panel
    has_companions: bool = False  # whether a cut also changes counts of its rows, and arrays with several for each
    counts: list[str] | None = None  # the names of those counts; with None, as in format 3, any that equals `size`
    dims: list[str] = field(default_factory=list)  # the dimensions whose labels name its entries
    causes: Causes = field(default_factory=dict)


@dataclass
class Verdict:
    """What the test of rows found."""

    extents: list[Extent] = field(default_factory=list)
    groups: dict[str, Extent] = field(default_factory=dict)  # by dimension, the arguments that go by its levels
    orders: dict[str, Order] = field(default_factory=dict)  # of each dimension that rows look up
    follows: dict[str, list[str | None]] = field(default_factory=dict)  # by parameter and axis: a dimension, or ROWS
    numbered: list[str] = field(default_factory=list)  # the dimensions whose labels only count the rows
    optional: list[str] = field(default_factory=list)  # the parameters that some of the rows do without


@dataclass
class FitRecord:
    """What a fit records. One of format 1 has none of this, and one of format 2 the first four fields."""

    families: dict[str, str] = field(default_factory=dict)  # of each parameter and outcome
    constants: dict[str, list[str | None]] = field(default_factory=dict)  # the dimensions of data that had labels
    columns: dict[str, list[str]] = field(default_factory=dict)  # of each table, by its argument or its statement
    inputs: list[str] | None = None  # the fingerprints of the model's arrays, unless it has too many
    parameters: list[str] = field(default_factory=list)
    verdict: Verdict = field(default_factory=Verdict)
    body: str = ""  # a digest of its code
    arguments: list[str] = field(default_factory=list)  # the names of its arrays
    point: dict[str, list[float]] = field(default_factory=dict)  # the first elements of a draw
    signatures: dict[str, Signature] = field(default_factory=dict)  # of the sites at that point
    excerpt: Json = None  # a few rows of the data, with their own signatures; None before format 4
    unread: list[str] = field(default_factory=list)  # the columns that the density does without
    dimensions: dict[str, str] = field(default_factory=dict)  # a fingerprint of each one's labels
    unused: dict[str, list[int]] = field(default_factory=dict)  # by dimension, the categories that no row had
    categories: dict[str, tuple[list[Json], bool]] = field(default_factory=dict)  # of each column, and if ordered
    zones: dict[str, str] = field(default_factory=dict)  # of each column of times
    units: dict[str, str] = field(default_factory=dict)  # of each column of times or durations
    gaps: list[str] = field(default_factory=list)  # the columns that had missing values
    entries: list[str] = field(default_factory=list)  # of the dicts among the arguments, in their order
    rows: dict[str, tuple[int, str]] = field(default_factory=dict)  # a column's length and form/fingerprint

    @classmethod
    def read(cls, posterior: "Dataset | None") -> "FitRecord":
        """The record of a posterior of any format, in today's terms."""
        stored = json.loads("{}" if posterior is None else posterior.attrs.get(_ATTRIBUTE, "{}"))
        if "parameters" not in stored:
            stored = _migrated(stored)
        verdict = Verdict(**stored["verdict"])
        verdict.extents = [Extent(**each) for each in stored["verdict"]["extents"]]
        verdict.groups = {dim: Extent(**each) for dim, each in stored["verdict"]["groups"].items()}
        known = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        known["verdict"] = verdict
        return cls(**known)

    def write(self, posterior: "Dataset") -> None:
        """Put the record in a posterior's attributes."""
        posterior.attrs[_ATTRIBUTE] = json.dumps(asdict(self), separators=(",", ":"))

    def frozen(self, groups: Groups) -> Frozen:
        """The fit's labels, constants and orders of columns and levels, which a body keeps on other data."""
        fitted = fitted_groups(groups)
        draws = groups.get("posterior", groups.get("prior"))
        labels: dict[str, Labels] = {}
        for group in filter(None, [*reversed(fitted.values()), draws]):  # the draws' own labels have the last word
            labels |= {str(dim): of_coordinate(index) for dim, index in group.indexes.items() if dim not in SAMPLE}
        constants: Json = fitted.get(CONSTANT, {})
        dims = {name: list(array.dims) for name, array in constants.items() if f"{name}_dim_0" not in array.dims}
        arrays = fitted_arrays(groups, CONSTANT)
        return Frozen(labels, arrays, self.constants | dims, self.columns, self.verdict.orders)


def _migrated(stored: Json) -> Json:
    """A record of format 1, 2 or 3 in today's terms."""
    old_verdict = stored.get("verdict") or {}
    follows = stored.get("carried", {})
    for name in stored.get("own", ()):  # the discrete parameters that have a value for each row
        follows[name][:1] = [dim or ROWS for dim in follows[name][:1]]
    orders = {dim: "fitted" if order == "fitted" else "given" for dim, order in old_verdict.get("orders", {}).items()}
    groups = {}
    for table in old_verdict.get("sides", ()):
        dim = table["dim"]
        if dim not in orders:
            continue
        if table["order"] == "fitted":
            orders[dim] = "fitted"
        # A table with an entry for each level was tested under its own order of levels. If the rows use another order,
        # that test says nothing, so every key is marked as failed.
        failed = table["failures"] | table["reordered"] if table["order"] == orders[dim] else stored["signatures"]
        groups[dim] = {"members": table["members"], "size": table["size"], "causes": dict.fromkeys(failed, "levels")}
    verdict = {"extents": _migrated_extents(old_verdict), "groups": groups, "orders": orders, "follows": follows}
    verdict |= {name: old_verdict[name] for name in ("numbered", "optional") if name in old_verdict}
    # Those formats have the index of a table once for each of its columns.
    rows = {re.sub(r"\[[^[]*\]\.index$", ".index", name): each for name, each in stored.get("rows", {}).items()}
    return stored | {"rows": rows, "parameters": list(follows), "verdict": verdict, "body": old_verdict.get("body", "")}


def _migrated_extents(old_verdict: Json) -> list[Json]:
    """The extents of a verdict of format 3, which only knew whether rows were apart.

    Rows that were not may be in order, which the test on new data then settles.
    """
    failures = old_verdict.get("failures", {})
    causes = {key: "raises" if cause == "raises" else "in order" for key, cause in failures.items()}
    extents = [
        {"members": members, "size": 0, "has_companions": old_verdict["counts"], "causes": causes}
        for members in old_verdict.get("rows", ())
    ]
    return extents or [{"members": {}, "size": 0, "causes": dict.fromkeys(causes, "untold")}]
