"""Show how a run is going: live in a terminal or a notebook, as a few plain lines anywhere else."""

import math
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

_LIVE_SECONDS = 0.25  # between redrawings, which is as often as numbers can be read
_FIRST_LINE_SECONDS = 10.0  # the wait for each later line doubles, so a long run logs few of them
_MAX_ROWS = 8  # more chains than fit in a glance share one row


class Status(NamedTuple):
    """What is shown of a run."""

    transitions: int  # finished by every chain, warm-up included
    divergences: np.ndarray  # of each chain, after warm-up
    step_sizes: np.ndarray | None


class Progress:
    """The display of one run. Chains advance in step, so they differ in their divergences and step sizes only."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        self._is_live = self._console.is_jupyter or self._console.is_interactive
        self._wait = _LIVE_SECONDS if self._is_live else _FIRST_LINE_SECONDS
        self._shown_at = -math.inf if self._is_live else time.perf_counter()
        # The time and the count of transitions at the last few updates. Older ones no longer tell the speed.
        self._marks: deque[tuple[float, int]] = deque(maxlen=8)
        self._redraw: Callable[[Table], None] | None = None
        self._exit = ExitStack()

    def update(self, status: Status, warmup: int, draws: int) -> None:
        """Note the run's speed, and show its status if that is due. `warmup` and `draws` are the planned lengths."""
        now = time.perf_counter()
        self._marks.append((now, status.transitions))
        if now - self._shown_at >= self._wait:
            self._show(status, warmup, draws)
            self._shown_at = now
            if not self._is_live:
                self._wait *= 2

    def close(self, status: Status, warmup: int, draws: int) -> None:
        """Show the last status, and give the terminal back."""
        with self._exit:
            self._show(status, warmup, draws)

    def _show(self, status: Status, warmup: int, draws: int) -> None:
        """Redraw the live table, or else print one line."""
        time_left = self._time_for(warmup + draws - status.transitions)
        if status.transitions < warmup:
            phase = "warm-up"
            done = status.transitions
            planned = warmup
        else:
            done = min(status.transitions - warmup, draws)
            planned = draws
            phase = "done" if done == draws else "sampling"
        if self._is_live:
            table = Table("chain", "phase", "", "draws", "divergences", "step size", "time left", box=None)
            bar = ProgressBar(planned, done, width=16)
            for chain, divergences, step_size in _rows(status):
                table.add_row(chain, phase, bar, f"{done}/{planned}", divergences, step_size, time_left)
            self._draw(table)
        else:
            chains, divergences, step_sizes = map(", ".join, zip(*_rows(status), strict=True))
            print(
                f"ppl: {phase}, {done}/{planned} draws in chains {chains}; divergences {divergences}; "
                f"step size {step_sizes}; time left {time_left}",
                file=sys.stderr,
                flush=True,
            )

    def _time_for(self, transitions: int) -> str:
        """The minutes and seconds that so many more transitions would take at the recent speed."""
        if transitions <= 0:
            return "0:00"
        if len(self._marks) < 2:
            return "?"
        elapsed, made = np.subtract(self._marks[-1], self._marks[0])
        minutes, seconds = divmod(math.ceil(transitions * elapsed / made), 60)
        return f"{minutes}:{seconds:02}"

    def _draw(self, table: Table) -> None:
        """Put a table in the place of the last one. The first opens the display."""
        if self._redraw:
            self._redraw(table)
        elif self._console.is_jupyter:
            from IPython.display import display

            # Unlike Rich's own live display, this needs no widgets.
            self._redraw = display(table, display_id=True).update
        else:
            live = self._exit.enter_context(Live(console=self._console, auto_refresh=False, redirect_stdout=False))
            self._redraw = partial(live.update, refresh=True)
            self._redraw(table)


def _rows(status: Status) -> list[tuple[str, str, str]]:
    """The number, the divergences and the step size of each chain as text; or one row for many chains."""

    def row(label: str, chains: int | slice) -> tuple[str, str, str]:
        step_size = "none" if status.step_sizes is None else f"{np.median(status.step_sizes[chains]):.3g}"
        return label, str(status.divergences[chains].sum()), step_size

    count = len(status.divergences)
    if count > _MAX_ROWS:
        return [row(f"0-{count - 1}", slice(None))]
    return [row(str(chain), chain) for chain in range(count)]
