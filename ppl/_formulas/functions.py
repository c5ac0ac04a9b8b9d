"""The closed table of what may stand inside a term. Nothing else can run. A flag is a boolean.

A *learning* function takes constants from the fitted rows, such as a mean, and the fit keeps them for new rows.
"""

import ast
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ppl._formulas import factors, transforms
from ppl._formulas.columns import Column, ColumnKind, Scalar, Value, as_floats, as_value, finite_floats
from ppl._utils.errors import ModelError

Function = Callable[..., Value]
Result = TypeVar("Result")
_MAX_DIGITS = 15  # that a float holds


def elementwise(function: np.ufunc, *arguments: Value) -> Value:
    """Apply a NumPy function to numbers and columns of numbers. A test, such as `x > 0`, refuses NaN."""
    if len(arguments) != function.nin:
        raise ModelError(f"{function.__name__} takes {function.nin} argument{'s' * (function.nin > 1)}")
    result = function(*map(as_floats, arguments))
    if result.dtype == bool:  # a NaN would otherwise pass unseen, as True or False
        for argument in arguments:
            if isinstance(argument, Column):
                finite_floats(argument)
            elif np.isnan(as_floats(argument)):
                raise ModelError("a number in its test is NaN, as log(-1) is; correct it")
    return as_value(result)


def _identity(x: Value) -> Value:
    """`I(x)`, whose brackets only keep arithmetic from being read as terms."""
    return x


def _combine(*items: Value) -> Value:
    """`c(…)`: a list of numbers or texts, with any lists among them spliced in."""
    combined: list[Scalar] = []
    for item in items:
        if isinstance(item, Column):
            raise ModelError('c() lists numbers or text in quotes, as in c("a", "b"), and no columns')
        combined += item if isinstance(item, tuple) else [item]
    return tuple(combined)


def _log(x: Value, base: Value = None) -> Value:
    natural = np.log(as_floats(x))
    return as_value(natural if base is None else natural / np.log(as_floats(base)))


def _round(x: Value, digits: Value = 0) -> Value:
    if digits not in range(-_MAX_DIGITS, _MAX_DIGITS + 1):
        raise ModelError(f"the digits must be a whole number, of at most {_MAX_DIGITS}")
    return as_value(np.round(as_floats(x), int(as_floats(digits))))


def _clip(x: Value, low: Value, high: Value) -> Value:
    least = as_floats(-np.inf if low is None else low)
    most = as_floats(np.inf if high is None else high)
    return as_value(np.clip(as_floats(x), least, most))


def is_textual(value: Value) -> bool:
    """Whether a value is a text or a column of labels."""
    return isinstance(value, str) or (isinstance(value, Column) and value.kind is ColumnKind.LABELS)


def _ifelse(test: Value, yes: Value, no: Value) -> Value:
    """`yes` where the test holds, and else `no`: as text or flags if both are such, and else as numbers."""
    is_true = finite_floats(test) != 0
    if is_textual(yes) and is_textual(no):
        texts = [np.asarray(each.values if isinstance(each, Column) else each, object) for each in (yes, no)]
        return Column(np.where(is_true, *texts), ColumnKind.LABELS)
    chosen = np.where(is_true, as_floats(yes), as_floats(no))
    return as_value(chosen != 0 if _is_flag(yes) and _is_flag(no) else chosen)


def _is_flag(value: Value) -> bool:
    return isinstance(value, bool) or (isinstance(value, Column) and value.kind is ColumnKind.FLAGS)


def _takes_floats_elementwise(function: object) -> bool:
    """Whether it is an elementwise NumPy function from floats to one float or flag. `matmul` is not elementwise."""
    if not isinstance(function, np.ufunc) or function.signature is not None:
        return False
    floats = "d" * function.nin
    return f"{floats}->d" in function.types or f"{floats}->?" in function.types


_UFUNCS = {f"np.{name}": function for name, function in vars(np).items() if _takes_floats_elementwise(function)}
_NAMED_ALIKE_IN_R = (
    "abs sign sqrt exp expm1 log2 log10 log1p floor trunc sin cos tan asin acos atan atan2 sinh cosh tanh"
)
_UFUNCS |= {name: _UFUNCS[f"np.{name}"] for name in _NAMED_ALIKE_IN_R.split()}
_UFUNCS |= {"ceiling": np.ceil, "pmin": np.minimum, "pmax": np.maximum}

FUNCTIONS: dict[str, Function] = {
    **{name: partial(elementwise, function) for name, function in _UFUNCS.items()},
    "I": _identity,
    "c": _combine,
    "log": _log,
    "round": _round,
    "np.round": _round,
    "np.clip": _clip,
    "ifelse": _ifelse,
    "np.where": _ifelse,
    "C": factors.contrasted,
    "factor": factors.factor,
    "as.factor": factors.as_factor,
    "ordered": factors.ordered,
    "relevel": factors.relevel,
}
LEARNING_FUNCTIONS: dict[str, Function] = {  # whose first argument is a `Learnt`
    "scale": transforms.scale,
    "center": transforms.center,
    "poly": transforms.poly,
    "ns": transforms.ns,
    "bs": transforms.bs,
    "splines::ns": transforms.ns,
    "splines::bs": transforms.bs,
    "cut": transforms.cut,
    "quantile": transforms.quantile,
    "mean": transforms.statistic(np.mean),
    "median": transforms.statistic(np.median),
    "sd": transforms.statistic(transforms.sd),
    "min": transforms.statistic(np.min),
    "max": transforms.statistic(np.max),
}
OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.Mod: np.mod,
    ast.FloorDiv: np.floor_divide,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Invert: np.logical_not,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}
# A column of the table that has one of these names hides the constant.
CONSTANTS = {"pi": np.pi, "np.pi": np.pi, "np.e": math.e, "Inf": np.inf, "np.inf": np.inf, "T": True, "F": False}

# Functions that formulas lack, by what to write in their place.
_NAMES_BY_REMEDY = {
    "write a:b": "interaction",
    "write s(x) + s(z), or te(x, z) for the whole surface": "ti t2",
    "write s(x), or ns(x, df=4)": "rcs cr pspline lo",
    "add ppl.gp.latent to the result": "gp",
    "take the column from ppl.observe(…, impute=True), and name it alone": "mi me",
    "write a group term, as in (1 | g)": "Error gr mm frailty",
    'write ordered(f, levels=c("low", "high"))': "as.ordered",
    "write factor(x)": "as.character droplevels",
    "write I(x != 0)": "as.logical",
    "write scale(x)": "standardize",
    "write mean(x), median(x), sd(x), min(x) or max(x), which the fit keeps": "np.mean np.median np.std np.min np.max",
    "list the numbers, as in c(0, 10, 20)": "seq range np.arange np.linspace",
    "add the columns as terms of their own": "cbind",
    "put the name in `backticks`": "Q",
    "it must stand alone, as a term of the whole sum": "s te mo offset",
}
CONTRASTS = {  # what to write in place of R's and patsy's contrasts, which are typed as names or as calls
    **dict.fromkeys(("contr.sum", "Sum"), 'write C(f, contrasts="sum")'),
    **dict.fromkeys(("contr.treatment", "Treatment"), 'write C(f, reference="b")'),
    **dict.fromkeys(("contr.poly", "Poly"), "write poly(as.numeric(f), 2)"),
}
_REMEDIES = CONTRASTS | {name: remedy for remedy, names in _NAMES_BY_REMEDY.items() for name in names.split()}


def unknown_function(name: str) -> ModelError:
    """The refusal of a function that is not in the table, with what to write in its place if that is known."""
    usual_remedy = (
        "a formula has arithmetic, comparisons, NumPy's elementwise functions and R's usual ones, so work this out "
        "as a column of the data"
    )
    return ModelError(f"there is no function {name!r}; {_REMEDIES.get(name, usual_remedy)}")


def called(
    name: str, function: Callable[..., Result], arguments: Sequence[Value], keywords: Mapping[str, Value]
) -> Result:
    """Call a formula's function. Arguments that do not suit it are refused, in a message that lists its own."""
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise ModelError(f"{error}; the arguments of {name} are ({names})") from None
    return function(*arguments, **keywords)
