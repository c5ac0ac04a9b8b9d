"""Show how a run is going: live in a terminal or a notebook, as a few plain lines anywhere else."""

import math
import sys
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

_LIVE_SECONDS = 0.25
_FIRST_LINE_SECONDS = 10.0  # the wait for each later line doubles, so a long run logs few of them
_MAX_ROWS = 8


class Status(NamedTuple):
    """What is shown of a run."""

    transitions: int  # finished by every chain, warm-up included
    divergences: np.ndarray  # of each chain, after warm-up
    step_sizes: np.ndarray | None


class Progress:
    """Chains advance in step, so they differ in their divergences and step sizes only."""

    def __init__(self) -> None:
        self._warmup = self._stop = 0
        self._console = Console(stderr=True)
        self._style = "notebook" if self._console.is_jupyter else "terminal" if self._console.is_interactive else "log"
        self._wait = _FIRST_LINE_SECONDS if self._style == "log" else _LIVE_SECONDS
        self._shown_at = time.perf_counter() if self._style == "log" else -math.inf
        self._marks: list[tuple[float, int]] = []
        self._view: Any = None
        self._exit = ExitStack()

    def update(self, status: Status, warmup: int, draws: int) -> None:
        self._warmup, self._stop = warmup, warmup + draws
        now = time.perf_counter()
        self._marks = [*self._marks[-7:], (now, int(status.transitions))]
        if now - self._shown_at >= self._wait:
            self._show(status)
            self._shown_at, self._wait = now, self._wait * (2 if self._style == "log" else 1)

    def close(self, status: Status, warmup: int, draws: int) -> None:
        self._warmup, self._stop = warmup, warmup + draws
        with self._exit:
            self._show(status)

    def _summary(self, status: Status) -> tuple[str, int, int, str]:
        """The phase, the transitions done and planned in it, and the time left in the run."""
        done = min(int(status.transitions), self._stop)
        left = "0:00" if done == self._stop else "?"
        if done < self._stop and self._marks and self._marks[-1][1] > self._marks[0][1]:
            seconds, transitions = np.subtract(self._marks[-1], self._marks[0])
            left = "{}:{:02}".format(*divmod(math.ceil((self._stop - done) * seconds / transitions), 60))
        if done < self._warmup:
            return "warm-up", done, self._warmup, left
        return ("done" if done == self._stop else "sampling", done - self._warmup, self._stop - self._warmup, left)

    @staticmethod
    def _rows(status: Status) -> list[tuple[str, str, str]]:
        def step_size(chains: slice) -> str:
            return "none" if status.step_sizes is None else f"{np.median(status.step_sizes[chains]):.3g}"

        count = len(status.divergences)
        if count > _MAX_ROWS:
            return [(f"0-{count - 1}", str(status.divergences.sum()), step_size(slice(None)))]
        return [(str(n), str(status.divergences[n]), step_size(slice(n, n + 1))) for n in range(count)]

    def _show(self, status: Status) -> None:
        if self._style == "log":
            phase, done, planned, left = self._summary(status)
            chains, divergences, steps = (", ".join(column) for column in zip(*self._rows(status), strict=True))
            print(
                f"ppl: {phase}, {done}/{planned} draws in chains {chains}; divergences {divergences}; "
                f"step size {steps}; time left {left}",
                file=sys.stderr,
                flush=True,
            )
        else:
            self._draw(self._table(status))

    def _table(self, status: Status) -> Table:
        phase, done, planned, left = self._summary(status)
        table = Table("chain", "phase", "", "draws", "divergences", "step size", "time left", box=None)
        for chain, divergences, step in self._rows(status):
            table.add_row(
                chain, phase, ProgressBar(planned, done, width=16), f"{done}/{planned}", divergences, step, left
            )
        return table

    def _draw(self, table: Table) -> None:
        if self._style == "terminal":
            self._view = self._view or self._exit.enter_context(
                Live(console=self._console, auto_refresh=False, redirect_stdout=False)
            )
            self._view.update(table, refresh=True)
        elif self._view is None:
            from IPython.display import display

            self._view = display(table, display_id=True)  # unlike Rich's own live display, this needs no widgets
        else:
            self._view.update(table)
