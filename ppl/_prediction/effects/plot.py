"""`ppl.plot_effect`: a picture of what `effect` returns."""

from typing import TYPE_CHECKING

import numpy as np

from ppl._fit.fit import SAMPLE
from ppl._utils.errors import ModelError, brief, label_text, printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from xarray import DataArray, Dataset

_QUANTILES = (0.05, 0.5, 0.95)
_LINES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (9, 3)))
_MARKERS = "os^Dv<>"
_CYCLED_COLOURS = 10  # in Matplotlib's default cycle, after which they would repeat
_LEGEND_ENTRIES = 20  # about what the height of a default figure holds


def plot_effect(result: "Dataset | DataArray", *, ax: "Axes | None" = None) -> "Axes":
    """Plot the median and the 90% interval of an effect: as curves with bands for a number, as points for a factor.

    Each level of `by` has a colour. Each class of the outcome has one too, or a style of its own if there is a `by`.

    Args:
        result: from `effect`, whose `expected` is plotted; or `result["contrast"]`.
        ax: the Matplotlib axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Example:
        >>> @ppl.model
        ... def line(x, y):
        ...     ppl.observe("y", dist.Normal(ppl.param("b", dist.Normal(0, 5)) * ppl.data("x", x), 1), y)
        >>> model = line([1.0, 2.0, 4.0], [2.1, 3.9, 8.2])
        >>> ppl.plot_effect(ppl.effect(model, ppl.sample(model, seed=1, progress=False), "x")).get_xlabel()
        'x'
    """
    import matplotlib.pyplot as plt

    draws = _variable_to_plot(result)
    of = draws.attrs["of"]
    is_curve = draws.attrs["kind"] == "curve"
    if is_curve:
        draws = draws.sortby(of)
    if ax is None:
        ax = plt.subplots(layout="constrained")[1]

    series_dims = [str(dim) for dim in draws.dims if dim not in (*SAMPLE, of)]  # `by` comes first
    quantiles = draws.quantile(_QUANTILES, SAMPLE).transpose(*series_dims, "quantile", of).values
    places = list(np.ndindex(quantiles.shape[:-2]))
    colours = _colours(quantiles.shape[0] if series_dims else 1)
    legend: list[tuple[Artist, str]] = []
    for number, place in enumerate(places):
        low, median, high = quantiles[place]
        colour = colours[place[0] if place else 0]
        series_of_a_colour = len(places) // len(colours)
        style = number % series_of_a_colour
        handle: Artist
        if is_curve:
            x = _on_axis(draws[of].values)
            (handle,) = ax.plot(x, median, color=colour, linestyle=_LINES[style % len(_LINES)])
            ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        else:
            side_by_side = 0.6 * ((number + 0.5) / len(places) - 0.5)  # the series spread over 0.6 of a tick's width
            x = np.arange(len(median)) + side_by_side
            (handle,) = ax.plot(x, median, _MARKERS[style % len(_MARKERS)], color=colour)
            ax.vlines(x, low, high, color=colour)
        labels = [draws[dim].values[index] for dim, index in zip(series_dims, place, strict=True)]
        legend.append((handle, ", ".join(map(_shown, labels))))

    if not is_curve:
        ax.set_xticks(range(draws.sizes[of]), list(map(_shown, draws[of].values)), parse_math=False)
        ax.set_xlim(-0.5, draws.sizes[of] - 0.5)
    ax.set_xlabel(_shown(of), parse_math=False)
    quantity = _shown(draws.attrs["quantity"])
    ax.set_ylabel(f"change in {quantity}" if draws.name == "contrast" else quantity, parse_math=False)
    if series_dims and len(legend) <= _LEGEND_ENTRIES:
        _add_legend(ax, legend, ", ".join(map(_shown, series_dims)))
    return ax


def _variable_to_plot(result: "Dataset | DataArray") -> "DataArray":
    """A dataset's `expected`, or the variable itself. It is refused if it lacks the dimensions that `effect` gave."""
    import xarray

    draws = result.get("expected") if isinstance(result, xarray.Dataset) else result
    if not isinstance(draws, xarray.DataArray) or not {draws.attrs.get("of"), *SAMPLE} <= set(draws.dims):
        raise ModelError(
            f'plot_effect takes the result of ppl.effect, or its "expected" or "contrast", with all its chains, draws '
            f"and values; not {brief(result)}"
        )
    return draws


def _colours(count: int) -> list[str] | list[tuple[float, ...]]:
    """A colour for each level, no two alike."""
    from matplotlib import colormaps

    if count <= _CYCLED_COLOURS:
        return [f"C{number}" for number in range(count)]
    return [tuple(colour) for colour in colormaps["viridis"](np.linspace(0, 1, count))]


def _on_axis(values: np.ndarray) -> np.ndarray:
    """Numbers or dates that Matplotlib can place. Durations count in days, and a period stands at its start."""
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "D")
    return np.array([value.start_time for value in values]) if hasattr(values[0], "start_time") else values


def _add_legend(ax: "Axes", entries: list[tuple["Artist", str]], title: str) -> None:
    """Add a legend that shows these labels exactly as they are.

    The texts are set afterwards, since Matplotlib would leave out one that starts with an underscore.
    """
    legend = ax.legend([handle for handle, _ in entries], ["label"] * len(entries))
    legend.set_title(title)
    legend.get_title().set_parse_math(False)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=label, parse_math=False)


def _shown(label: object) -> str:
    return printable(label_text(label))
