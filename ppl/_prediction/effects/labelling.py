"""The result of `effect`, with its dimensions and their labels."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from ppl._fit.fit import SAMPLE, axes
from ppl._fit.replaying import Arrays
from ppl._language.alignment import class_dimension
from ppl._language.interpreter import Site
from ppl._language.layout import Layout
from ppl._prediction.effects.column import ModelInput
from ppl._utils.labels import Labels, as_coordinate

if TYPE_CHECKING:
    from xarray import Dataset


def as_dataset(
    arrays: Arrays,
    site: Site,
    layout: Layout,
    column: ModelInput,
    values: Labels,
    by: ModelInput | None,
    is_curve: bool,
) -> "Dataset":
    """The result as a labelled data set.

    The arrays are by chain, draw, value of the column (but for the slope), group, and the site's later axes.

    Each variable's attributes say what `plot_effect` needs, so that one of them can be plotted alone.
    """
    import xarray

    later_dims = list(axes(site.name, len(site.shape), layout)[1:])
    has_classes = arrays["expected"].ndim > len(SAMPLE) + 2 + len(later_dims)
    if has_classes:
        later_dims.append(class_dimension(site.name))
    taken = [*SAMPLE, "expected", "contrast", "slope", *later_dims]
    of_dim = _free_name(column.name, taken)
    by_dim = _free_name("group" if by is None else by.name, [*taken, of_dim])

    quantity = f"probability of {site.name}" if has_classes else f"mean {site.name}"
    notes = {"of": of_dim, "quantity": quantity, "kind": "curve" if is_curve else "points"}
    variables = {}
    for name, array in arrays.items():
        value_dims = [] if name == "slope" else [of_dim]
        variables[name] = [*SAMPLE, *value_dims, by_dim, *later_dims], array, notes
    result = xarray.Dataset(variables)

    for dim in later_dims:
        labels = layout.dimensions.labels.get(dim)
        result.coords[dim] = range(result.sizes[dim]) if labels is None else as_coordinate(labels)
    result.coords[of_dim] = as_coordinate(values)
    return result.squeeze(by_dim) if by is None else result.assign_coords({by_dim: as_coordinate(by.levels)})


def _free_name(name: str, taken: Collection[str]) -> str:
    """A name, with an underscore after it if a variable or another dimension has it."""
    return _free_name(f"{name}_", taken) if name in taken else name
