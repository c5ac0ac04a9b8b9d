"""The labels of a group `a:b`. Each is one text, such as "north:3".

A *part* is one of the variables, `a` or `b`. The fit keeps the labels of each part too. A new row's parts are matched
against those, so that the row gets the same text as the fitted rows of its group.
"""

from collections.abc import Sequence

import numpy as np

from ppl._formulas.algebra import Product, term_label
from ppl._formulas.columns import Native
from ppl._formulas.names import as_name
from ppl._formulas.variables import Variables
from ppl._language.kept import fitted_labels, uses_earlier_fit
from ppl._language.statements import dim
from ppl._utils.errors import ModelError, label_text, quoted
from ppl._utils.labels import Labels, checked_positions, factorized, folded, in_order


def group_labels(factor: Product, variables: Variables) -> Native:
    """The label of each row's group, which is one variable or a combination of several.

    It is a column, as a table library holds one. When a combination is fitted, this also declares a dimension for each
    part, so that the fit keeps the part's labels.
    """
    import pandas as pd

    if len(factor) == 1:
        return variables.labels(factor[0])
    codes = []  # for each part, by row
    texts = []  # for each part, by code
    for variable in factor:
        part_codes, distinct = factorized(variables.labels(variable), variable.where)
        dimension = as_name(f"{variables.name}.{variable.label}.part")
        if not uses_earlier_fit():
            dim(dimension, in_order(distinct))
        codes.append(part_codes)
        texts.append(_texts(distinct, fitted_labels(dimension), f"{variable.where} of {term_label(factor)!r}"))
    group_codes, combinations = pd.MultiIndex.from_arrays(codes).factorize()
    names = pd.Index([_joined(texts, each) for each in combinations], object)
    return pd.Categorical.from_codes(group_codes, names).reorder_categories(in_order(names))


def _joined(texts: Sequence[list[str]], codes: Sequence[int]) -> str:
    """The text of one combination, from the code of each of its parts."""
    return ":".join(part_texts[code] for part_texts, code in zip(texts, codes, strict=True))


def _texts(labels: Labels, fitted: "Labels | None", where: str) -> list[str]:
    """Each label of one part as text. One that matches a fitted label gets that label's text.

    A new label is refused if it differs from a fitted one only by case or outer spaces.
    """
    if fitted is None:
        return list(map(_text, labels))
    places = checked_positions(labels, fitted, where=f"the fit, for {where},")  # −1 for a new label
    known = set(folded(fitted))
    new = labels[places < 0]
    is_alike = np.array([label in known for label in folded(new)], bool)
    if is_alike.any():
        raise ModelError(
            f"{quoted(new[is_alike])[0]} in {where} differs from a fitted label only by case or outer spaces; "
            "correct it"
        )
    fitted_texts = list(map(_text, fitted))
    return [_text(label) if place < 0 else fitted_texts[place] for label, place in zip(labels, places, strict=True)]


def _text(label: object) -> str:
    """A label as text, such that equal text means equal labels.

    So 3.0 reads as 3, and a label is put in quotes if it has a colon or starts with a quote.
    """
    text = label_text(int(label) if isinstance(label, float) and label.is_integer() else label)
    return repr(text) if ":" in text or text.startswith(("'", '"')) else text
