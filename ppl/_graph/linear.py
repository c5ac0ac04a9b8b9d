"""The linear form: a value as a sum of terms, each a known coefficient times elements of some unknowns.

    a[group] + X @ b + sd * z[group] * x

has three terms. The second has a width, the columns of X, that it is summed over. The third has two lookups, `sd` and
`z`. A variable that no rule takes apart is left *whole*: it is an unknown by itself, so every form is exact. Whoever
reads a form decides whether its unknowns make it linear for their purpose.

Every array of a term broadcasts to the value's shape followed by the term's width.

The *sources* are the variables at which the analysis stops, such as parameters. A *rule* gives the form of one
primitive's result. *Codes* are indices into a flattened variable.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._graph import host, numpy_rules
from ppl._graph.dependence import Dependence, Read
from ppl._graph.expression import Values
from ppl._graph.graph import Equation
from ppl._graph.propagation import AbstractDomain
from ppl._utils.arrays import Shape, Tensor, namespace

# Beyond these bounds a value is left whole. They are judgements, to keep the analysis quick: products multiply terms.
_MAX_TERMS = 256
_MAX_NESTED_WIDTH = 64  # of a sum within a sum, whose arrays are repeated for it


class Lookup(NamedTuple):
    """The elements `function(variable.ravel()[codes])`."""

    variable: int
    codes: np.ndarray  # or traced, in a function of some of the rows
    function: str | None = None  # "log" or "reciprocal"

    def value(self, values: Values) -> Tensor:
        """The elements, from the variables' values, in the shape of the codes."""
        table = values[self.variable]
        xp = namespace(table)
        has_known_codes = isinstance(self.codes, np.ndarray)
        if has_known_codes and is_identity(self.codes, xp.size(table)):
            taken = xp.reshape(table, self.codes.shape)
        elif has_known_codes and xp is np:
            taken = np.ravel(table)[self.codes]
        else:
            taken = jnp.ravel(table).at[self.codes].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return taken if self.function is None else getattr(namespace(taken), self.function)(taken)


class Term(NamedTuple):
    """The product of known arrays and of lookups, summed over their last axis."""

    known: tuple[np.ndarray, ...] = ()  # the factors of its coefficient, kept apart so that no large array is copied
    lookups: tuple[Lookup, ...] = ()  # a term with none is part of the offset
    width: int = 1  # the length of that axis

    @property
    def coefficient(self) -> np.ndarray:
        """The product of the known arrays."""
        return functools.reduce(operator.mul, self.known) if self.known else np.ones(1)

    @property
    def variables(self) -> tuple[int, ...]:
        return tuple(lookup.variable for lookup in self.lookups)

    @property
    def is_lookup(self) -> bool:
        """Whether the term is a single lookup, with no coefficient and no sum."""
        return len(self.lookups) == 1 and not self.known and self.width == 1

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> "Term":
        """The term with each of its arrays passed through a function."""
        lookups = tuple(lookup._replace(codes=function(lookup.codes)) for lookup in self.lookups)
        return Term(tuple(map(function, self.known)), lookups, self.width)

    def columns(self) -> list["Term"]:
        """Terms of width 1 that add up to this one."""

        def column(place: int) -> Term:
            return self.mapped(lambda array: array if array.shape[-1] == 1 else array[..., place : place + 1])

        return [column(place)._replace(width=1) for place in range(self.width)]

    def product(self, values: Values) -> Tensor:
        """Its value, not yet summed over its width."""
        return functools.reduce(operator.mul, [*self.known, *(lookup.value(values) for lookup in self.lookups)])

    def value(self, values: Values) -> Tensor:
        """Its value, summed over its width."""
        if self.width == 1:
            return self.product(values)[..., 0]
        unknown = self._replace(known=()).product(values) if self.lookups else np.ones(1)
        factors = self.coefficient, unknown
        xp = namespace(*factors)
        return xp.vecdot(*(xp.broadcast_to(each, (*each.shape[:-1], self.width)) for each in factors))


Form = tuple[Term, ...]
Rule = Callable[["Linear", Equation, int], Form | None]  # the form of an equation's result, or None to leave it whole


def offset_of(form: Form) -> np.ndarray:
    """The sum of the terms that are known."""
    terms = [term.value({}) for term in form if not term.lookups]
    return np.asarray(functools.reduce(operator.add, terms) if terms else 0.0)


def has_rows(array: np.ndarray, rows: int) -> bool:
    """Whether an array of a term has an axis of this length, apart from its width."""
    return rows in array.shape[:-1]


def is_identity(codes: np.ndarray, size: int) -> bool:
    """Whether codes take every element of a variable once, in order."""
    return codes.size == size and np.array_equal(codes.ravel(), np.arange(size))


class Linear(AbstractDomain[Form]):
    """The linear form of each variable. Fewer `rules` give a coarser one, in which more is left whole."""

    def __init__(self, dependence: Dependence, sources: Iterable[int], rules: Mapping[str, Rule] | None = None) -> None:
        super().__init__(dependence.graph, sources, RULES if rules is None else rules)
        self.dependence = dependence

    def whole(self, variable: int, function: str | None = None) -> Form:
        """The form of a variable as an unknown by itself."""
        kind = self.graph.types[variable]
        codes = np.arange(kind.size, dtype=np.int32).reshape(*kind.shape, 1)
        return (Term(lookups=(Lookup(variable, codes, function),)),)

    def leaf(self, variable: int) -> Form | None:
        """The form of a variable that needs no rule, or None if a rule is to be applied.

        A known value is one term, or no terms if it is a broadcast zero. A source, or a result with no rule, is left
        whole.
        """
        if getattr(getattr(self.graph.types[variable], "dtype", None), "kind", "") != "f":
            return ()  # an index or a condition, which no rule reads the form of
        if variable in self.sources:
            return self.whole(variable)
        if (known := self.dependence.known(variable)) is not None:
            unrepeated = _without_broadcast(known)
            is_zero = unrepeated.size == 1 and not unrepeated.any()
            return () if is_zero else (Term((unrepeated[..., None],)),)
        equation = self.graph.producers.get(variable)
        if equation is None or self.rule_of(equation) is None:
            return self.whole(variable)
        return None

    def transfer(self, equation: Equation, output: int) -> Form:
        form = self.rules[equation.name](self, equation, output)
        return self.whole(output) if form is None or len(form) > _MAX_TERMS else form

    def operand(self, equation: Equation, position: int, output: int, form: Form | None = None) -> Form:
        """An operand's form, with each element put where the output reads it. `form` stands in for it, if given."""
        read = self.dependence.read(equation, position, output)
        form = self(equation.inputs[position]) if form is None else form
        return _moved(form, read, self.graph.types[output].shape)

    def argument(self, lookup: Lookup, primitive: str) -> Form | None:
        """If a lookup of width 1 is into `primitive(u)`, the form of u at the same elements; and otherwise None."""
        equation = self.graph.producers.get(lookup.variable)
        if equation is None or equation.name != primitive or lookup.function or lookup.variable in self.sources:
            return None
        form = self(equation.inputs[0])
        shape = self.graph.types[lookup.variable].shape
        codes = lookup.codes[..., 0]
        if codes.shape == shape and is_identity(codes, codes.size):
            return form
        return _moved(form, Read(np.unravel_index(codes, shape) if shape else ()), codes.shape)

    def exponent(self, lookup: Lookup) -> Form | None:
        """The form of the logarithm of a lookup, if that is an exponential or the reciprocal of one."""
        if lookup.function != "reciprocal":
            return self.argument(lookup, "exp")
        form = self.argument(lookup._replace(function=None), "exp")
        return form and _negated(form)

    def logarithm(self, form: Form) -> Form | None:
        """The form of the logarithm of a product, as `log(hours) + eta` is of `hours * exp(eta)`.

        It is None unless the known factor is positive, and at most one unknown factor is not an exponential.
        """
        if len(form) != 1 or form[0].width > 1 or not (form[0].coefficient > 0).all():
            return None
        terms = [Term((np.log(form[0].coefficient),))] if form[0].known else []
        others = []
        for lookup in form[0].lookups:
            if (exponent := self.exponent(lookup)) is None:
                others.append(lookup)
            else:
                terms += exponent
        if len(others) > 1 or any(lookup.function for lookup in others):  # two factors might both be negative
            return None
        return (*terms, *(Term(lookups=(lookup._replace(function="log"),)) for lookup in others))

    def checked(self, variable: int) -> Form:
        """The form of a variable, verified by comparing its value with the graph's at one random point.

        If the two differ by more than rounding, the variable is returned whole instead.
        """
        form = self(variable)
        generator = np.random.default_rng(0)
        unknowns = {each: each for term in form for each in term.variables}
        needed = self.graph.only((variable, unknowns))  # its outputs are the variable, and the unknowns by number
        part = needed.cut([*self.sources, *self.graph.inputs])
        point = [generator.uniform(0.5, 1, kind.shape).astype(kind.dtype) for kind in part.shapes(part.inputs)]
        expected, values = host.evaluate(part, point)
        with np.errstate(all="ignore"):
            terms = [np.asarray(term.value(values)) for term in form]
            size = sum(np.abs(term).max(initial=0, where=np.isfinite(term)) for term in terms)
            tolerance = np.finfo(expected.dtype).eps ** 0.5 * (1 + size)
            is_same = np.isclose(sum(terms), expected, rtol=0, atol=tolerance)
        return form if is_same.all() else self.whole(variable)


def _without_broadcast(array: np.ndarray) -> np.ndarray:
    """The array with length 1 along each axis on which it only repeats its memory."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _moved(form: Form, read: Read, shape: Shape) -> Form:
    """The form of a result of this shape, whose elements are copies of those of a value with the given form.

    For each axis of that value, `read.axes` has the axis of the result that it becomes, or an array of positions.
    """
    places = read.places(shape)

    def rearranged(array: np.ndarray) -> np.ndarray:
        varying = {axis: place for axis, place in enumerate(read.axes) if array.shape[axis] > 1}
        new_axes = {axis: place for axis, place in varying.items() if isinstance(place, int)}
        is_gathered = len(new_axes) < len(varying)
        if is_gathered:
            return array[tuple(places[axis] if axis in varying else 0 for axis in range(len(places)))]
        # The axes only change places, which needs no copy.
        sizes = {place: array.shape[axis] for axis, place in new_axes.items()}
        order = sorted(range(len(places)), key=lambda axis: new_axes.get(axis, -1))
        view = array.transpose(*order, len(places))
        return view.reshape(*(sizes.get(axis, 1) for axis in range(len(shape))), array.shape[-1])

    return tuple(term.mapped(rearranged) for term in form)


def _negated(form: Form) -> Form:
    return tuple(term._replace(known=(*term.known, -np.ones((1,) * _rank(term)))) for term in form)


def _rank(term: Term) -> int:
    """The number of axes that each of a term's arrays has."""
    return (term.known[0] if term.known else term.lookups[0].codes).ndim


def _merged_axes(term: Term, sizes: Shape, add_axes: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Term:
    """The term with the last axes of its arrays, which have these sizes, flattened into one axis: its new width.

    Each array is first passed through `add_axes`, which may insert those of the axes that it lacks.
    """

    def merge(array: np.ndarray) -> np.ndarray:
        array = add_axes(array)
        head = array.shape[: -len(sizes)]
        if math.prod(array.shape[-len(sizes) :]) > 1:
            array = np.broadcast_to(array, head + sizes)
        return array.reshape(*head, -1)

    return term.mapped(merge)._replace(width=math.prod(sizes))


def _product(left: Form, right: Form) -> Form | None:
    """The form of a product, multiplied out; or None if that is too large."""
    if len(left) * len(right) > _MAX_TERMS:
        return None
    terms = []
    for a, b in itertools.product(left, right):
        widths = a.width, b.width
        if min(widths) > 1:
            if math.prod(widths) > _MAX_NESTED_WIDTH:
                return None
            a = _merged_axes(a, widths, lambda array: array[..., None])
            b = _merged_axes(b, widths, lambda array: array[..., None, :])
        terms.append(Term(a.known + b.known, a.lookups + b.lookups, max(a.width, b.width)))
    return tuple(terms)


def _summed(form: Form | None, sizes: Shape) -> Form | None:
    """The form summed over its last axes, which have these sizes; or None if the sum is empty or too wide."""
    if form is None or 0 in sizes:
        return None
    if any(term.width > 1 and term.width * math.prod(sizes) > _MAX_NESTED_WIDTH for term in form):
        return None
    return tuple(_merged_axes(term, (*sizes, term.width)) for term in form)


def _pass_through(linear: Linear, equation: Equation, output: int) -> Form | None:
    """A broadcast, a copy, or a cast to the same type."""
    types = linear.graph.types
    return linear.operand(equation, 0, output) if types[equation.inputs[0]].dtype == types[output].dtype else None


def _add(linear: Linear, equation: Equation, output: int) -> Form:
    return linear.operand(equation, 0, output) + linear.operand(equation, 1, output)


def _subtract(linear: Linear, equation: Equation, output: int) -> Form:
    return linear.operand(equation, 0, output) + _negated(linear.operand(equation, 1, output))


def _negate(linear: Linear, equation: Equation, output: int) -> Form:
    return _negated(linear(equation.inputs[0]))


def _multiply(linear: Linear, equation: Equation, output: int) -> Form | None:
    return _product(linear.operand(equation, 0, output), linear.operand(equation, 1, output))


def _divide(linear: Linear, equation: Equation, output: int) -> Form | None:
    """The numerator times the divisor's reciprocal.

    A divisor that is a plain product is inverted factor by factor. Any other is left whole, and inverted as one
    unknown.
    """
    divisor = linear(equation.inputs[1])
    if len(divisor) == 1 and divisor[0].width == 1 and not any(lookup.function for lookup in divisor[0].lookups):
        with np.errstate(all="ignore"):
            known = tuple(1 / factor for factor in divisor[0].known)
        inverse: Form = (Term(known, tuple(each._replace(function="reciprocal") for each in divisor[0].lookups)),)
    else:
        inverse = linear.whole(equation.inputs[1], "reciprocal")
    return _product(linear.operand(equation, 0, output), linear.operand(equation, 1, output, inverse))


def _logarithm(linear: Linear, equation: Equation, output: int) -> Form | None:
    return linear.logarithm(linear(equation.inputs[0]))


def _reduce_sum(linear: Linear, equation: Equation, output: int) -> Form | None:
    shape = linear.graph.types[equation.inputs[0]].shape
    summed = list(equation.params["axes"])
    order = [axis for axis in range(len(shape)) if axis not in summed] + summed
    read = Read(tuple(map(order.index, range(len(shape)))))
    form = _moved(linear(equation.inputs[0]), read, tuple(shape[axis] for axis in order))
    return _summed(form, tuple(shape[axis] for axis in summed))


def _dot_general(linear: Linear, equation: Equation, output: int) -> Form | None:
    kinds = [linear.graph.types[operand] for operand in equation.inputs]
    if any(kind.dtype != linear.graph.types[output].dtype for kind in kinds):
        return None
    left, right, kept = numpy_rules.product_axes((kinds[0].ndim, kinds[1].ndim), equation.params["dimension_numbers"])
    sizes = dict(zip(left + right, kinds[0].shape + kinds[1].shape, strict=True))
    summed = [axis for axis in left if axis not in kept]
    order = kept + summed
    factors = (
        _moved(linear(operand), Read(tuple(map(order.index, axes))), tuple(sizes[axis] for axis in order))
        for operand, axes in zip(equation.inputs, (left, right), strict=True)
    )
    return _summed(_product(*factors), tuple(sizes[axis] for axis in summed))


def _select_elements(linear: Linear, equation: Equation, output: int) -> Form | None:
    """The form of a lookup, a slice, a join or a `where`, in which each element is copied from one operand.

    An operand that supplies only some elements gets a coefficient of 0 at the others. It gives None if an index or a
    condition is unknown, if some element comes from no operand, or if such a 0 might multiply an infinity.
    """
    types = linear.graph.types
    reads: dict[int, Read] = {}
    for position, operand in enumerate(equation.inputs):
        if types[operand].dtype == types[output].dtype:
            reads[position] = linear.dependence.read(equation, position, output)
        elif linear.dependence.known(operand) is None:  # an index or a condition that depends on an unknown
            return None
    if any(place is None for read in reads.values() for place in read.axes):
        return None
    if equation.name == "scatter":  # the array, operand 0, shows wherever the updates, operand 2, are not written
        reads[0] = reads[0]._replace(where=~reads[2].where)
    if not np.all(sum(read.where.astype(np.int8) for read in reads.values()) == 1):
        return None  # some element is filled in, as one out of range is
    terms: list[Term] = []
    for position, read in reads.items():
        form = _moved(linear(equation.inputs[position]), read, types[output].shape)
        if read.where.all():
            terms += form
        elif read.where.any():
            lookups = [lookup for term in form for lookup in term.lookups]
            if any(each.function or each.variable not in linear.sources for each in lookups):
                return None  # what is left out may not be finite, and 0 times that is not 0
            for term in form:
                coefficient = np.where(read.where[..., None], term.coefficient, 0)
                terms.append(term._replace(known=(coefficient,)))
    return tuple(terms)


# These leave every sum whole, so they find the factors of a product.
PRODUCT_RULES: dict[str, Rule] = {
    **dict.fromkeys(["broadcast_in_dim", "convert_element_type", "copy", "name"], _pass_through),
    **dict.fromkeys([*numpy_rules.MOVES, "scatter", "select_n"], _select_elements),
    "mul": _multiply,
    "div": _divide,
}
RULES: dict[str, Rule] = {
    **PRODUCT_RULES,
    "add": _add,
    "add_any": _add,
    "sub": _subtract,
    "neg": _negate,
    "log": _logarithm,
    "reduce_sum": _reduce_sum,
    "dot_general": _dot_general,
}
