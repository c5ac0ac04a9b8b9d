"""The design matrix of some terms, and the basis in which default priors are put on it."""

import itertools
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ppl._errors import ModelError, label_text
from ppl._formulas.parsing import Product, label, term_label
from ppl._formulas.variables import Levels, Variables
from ppl._memory import require_memory

_MAX_COLUMNS = 2000
_ALIASED = 1e-11  # the share of a column's size below which what the earlier ones leave of it is rounding
_BLOCK = 4096  # rows


class Matrix(NamedTuple):
    values: np.ndarray  # by row and column
    labels: list[str]
    terms: list[str]  # of each column


def design_matrix(terms: Sequence[Product], variables: Variables) -> Matrix:
    """With treatment contrasts wherever they keep the columns independent, as in R."""
    names = list(dict.fromkeys(name for term in terms for name in term))
    values = [variables[name] for name in names]
    sizes = tuple(len(each.labels) if isinstance(each, Levels) else 0 for each in values)
    numbered = tuple(tuple(map(names.index, term)) for term in terms)
    for term, numbers in zip(terms, numbered, strict=True):
        if (count := math.prod(sizes[number] or 1 for number in numbers)) > _MAX_COLUMNS:
            raise ModelError(
                f"the term {term_label(term)!r} has {count:,} levels, and the limit is {_MAX_COLUMNS:,}; make it a "
                "group term, as in (1 | g). If it should be a number, convert its column"
            )

    def pieces(number: int, level: int | None, mark: str) -> list[tuple[str, np.ndarray]]:
        name, value = label(names[number]), values[number]
        if isinstance(value, Levels):
            return [(f"{name}[{mark}{label_text(value.labels[level])}]", value.codes == level)]
        return [(name, value)] if value.ndim == 1 else [(f"{name}[{n + 1}]", each) for n, each in enumerate(value.T)]

    coded = _coding(numbered, sizes)
    require_memory(24 * variables.rows * len(coded), "its design matrix", "use a group term for a large factor")
    labels, owners, columns = [], [], []
    for owner, parts in coded:
        for product in itertools.product(*(pieces(*part) for part in parts)):
            labels.append(":".join(name for name, _ in product) or "Intercept")
            owners.append(term_label(terms[owner]))
            columns.append(math.prod((column for _, column in product), start=np.ones(variables.rows)))
    if repeated := [name for place, name in enumerate(labels) if name in labels[:place]]:
        raise ModelError(f"two of its coefficients would be named {repeated[0]!r}; rename a column")
    return Matrix(np.reshape(columns, (len(columns), variables.rows)).T, labels, owners)


@lru_cache(256)
def _coding(
    terms: tuple[tuple[int, ...], ...], sizes: tuple[int, ...]
) -> list[tuple[int, list[tuple[int, int | None, str]]]]:
    """For each column, its term and its parts: a variable, the level of its dummy, and "T." for a contrast.

    formulaic is shown numbered variables with numbered levels, so that no name of the user's can confuse it. A size of
    0 means a numeric variable.
    """
    import formulaic
    import pandas as pd

    texts = [":".join(f"v{number}" for number in term) or "1" for term in terms]
    table = {f"v{n}": pd.Categorical([0], range(size)) if size else [0.0] for n, size in enumerate(sizes)}
    formula = formulaic.Formula(" + ".join(["0", *texts]), _ordering="none")
    structure = formula.get_model_matrix(pd.DataFrame(table, index=[0])).model_spec.structure

    def parts(column: str) -> list[tuple[int, int | None, str]]:
        found = re.findall(r"v(\d+)(?:\[(T\.)?(\d+)\])?", column)
        return [(int(number), int(level) if level else None, mark) for number, mark, level in found]

    return [(term, parts(column)) for term, each in enumerate(structure) for column in each.columns]


def orthonormalising(columns: np.ndarray) -> np.ndarray:
    """The upper triangular T for which `columns @ T` has orthogonal columns, each with a mean square of 1.

    Another unit or origin for a predictor only mixes earlier columns into later ones, so `columns @ T` stays the same.
    A column that the earlier ones explain comes out as 0 on these rows, and is scaled by its own size.
    """
    count = columns.shape[1]
    blocks = [np.linalg.qr(columns[start : start + _BLOCK], "r") for start in range(0, len(columns), _BLOCK)]
    root = np.vstack([np.zeros((0, count)), *blocks]) / max(1, len(columns)) ** 0.5
    transform, found = np.eye(count), np.zeros_like(root)
    for place, column in enumerate(root.T):
        size = np.linalg.norm(column)
        for _ in range(2):  # the second time takes out what rounding left
            overlaps = found.T @ column
            column = column - found @ overlaps
            transform[:, place] -= transform @ overlaps
        left = np.linalg.norm(column)
        transform[:, place] /= left if left > _ALIASED * size else size or 1
        found[:, place] = column / left if left > _ALIASED * size else 0
    return transform
