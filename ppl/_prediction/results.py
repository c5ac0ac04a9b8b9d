"""The draws that a prediction uses, and the labels that its result gets."""

from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import SAMPLE, dataset
from ppl._fit.replaying import Arrays
from ppl._language.alignment import class_dimension
from ppl._language.layout import Layout
from ppl._utils.errors import ModelError, whole_number
from ppl._utils.labels import as_coordinate

if TYPE_CHECKING:
    from xarray import Dataset


def thinned(posterior: "Dataset", draws: int | None) -> "Dataset":
    """The posterior with `draws` evenly spread draws of each chain, or with all of them for None."""
    if draws is None:
        return posterior
    available = posterior.sizes.get("draw", 0)
    if whole_number("draws", draws, 1) > available:
        raise ModelError(f"draws={draws} is for each chain, and the fit's have only {available}")
    return posterior.isel(draw=np.arange(draws) * available // draws)


def labelled(arrays: Arrays, layout: Layout) -> "Dataset":
    """Arrays by chain and draw as a dataset, with the dimensions of their sites.

    An array that has one more axis than its site holds class probabilities, and that axis gets the classes' dimension.
    """
    by_class = {name: array for name, array in arrays.items() if array.ndim > len(SAMPLE + layout.sites[name].shape)}
    # One class has the site's own shape, so it stands in while the other dimensions are labelled.
    first_class = {name: array[..., 0] for name, array in by_class.items()}
    result = with_class_labels(dataset(arrays | first_class, layout), layout)
    for name, probabilities in by_class.items():
        dim = class_dimension(name)
        result[name] = (*result[name].dims, dim), probabilities
        if dim not in result.coords:
            result.coords[dim] = np.arange(probabilities.shape[-1])
    return result


def with_class_labels(group: "Dataset", layout: Layout) -> "Dataset":
    """The group with the class labels of each categorical outcome, as a coordinate and as its `categories`.

    The outcome's values stay as they are: positions among those labels.
    """
    for name in map(str, group.data_vars):
        dim = class_dimension(name)
        labels = layout.dimensions.labels.get(dim)
        if labels is not None:
            group = group.assign_coords({dim: as_coordinate(labels)})
            group[name] = group[name].assign_attrs(categories=[str(label) for label in labels])
    return group
