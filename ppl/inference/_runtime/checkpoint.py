"""When a run is saved, and whether a stored run is the one that is asked for. `checkpoint_file` has the format.

A run's identity is what must match for it to go on: its settings, and digests of its data and its program.
An engine is a way to sample, such as NUTS or Gibbs. In a hand-over, an engine finds that it does not suit the model,
and the run starts again with another. A centring says how far each hierarchical parameter is centred or non-centred.
"""

import json
import sqlite3
import time
from typing import Any

import numpy as np

from ppl._graph import host
from ppl._target import Figures, Target
from ppl._utils.errors import some, warn
from ppl.inference._runtime import schema
from ppl.inference._runtime.checkpoint_file import CheckpointFile
from ppl.inference._runtime.engine import NamedArrays
from ppl.inference._runtime.runner import Runner
from ppl.inference._verification import disagreement

_SECONDS = 2.0  # the least time between saves, which is about the work that a crash can lose
# A log density can be near 0 while its terms are large, and it keeps their rounding. So in float32 it may differ by as
# much as `check_rounding` lets pass without a warning.
_FLOAT32_ROUNDING = 0.05
_OTHER_NUMBERS = "belongs to another model or other data: they give other numbers at its last draw"


class Checkpoint:
    """The run that a file holds, if any, and the saves of the run that goes on from there.

    Call `claim` before compiling, `restore` once the runner exists, and `save` as the run goes. After a hand-over, call
    `abandon` and begin again with `claim`.
    """

    def __init__(self, file: CheckpointFile) -> None:
        self._file = file
        self._due = 0.0  # the time of the next save
        self._has_warned = False
        self.stored = file.read_state()
        with file.refusing_damage():
            as_json = self.stored.arrays.pop("hand_overs", "{}") if self.stored else "{}"
            # The reason for each hand-over so far, such as {"gibbs_handed_over": "it mixes slowly here: …"}. The caller
            # adds to it. It is saved with the run, so that the fit of a resumed run reports these reasons too.
            self.hand_overs: dict[str, str] = json.loads(str(as_json))

    def setting(self, name: str) -> Any:
        """A part of the stored run's identity, or None if there is no such run."""
        return self.stored and self.stored.identity.get(name)

    @property
    def engine(self) -> str | None:
        """The name of the stored run's engine, or None if no run is stored."""
        return self.stored and str(self.stored.arrays.get("engine"))

    @property
    def centred_sites(self) -> set[str] | None:
        """The names of the parameters that have a stored centring, or None if no run is stored.

        They are read from the arrays' names, which have the form `centring/<site>/<field>`. A resumed run must
        reparameterise the same sites, or the stored positions would stand for other values.
        """
        return self.stored and {name.split("/")[0] for name in self.arrays("centring/")}

    def arrays(self, prefix: str) -> NamedArrays:
        """The stored arrays whose names start with `prefix`, keyed by the rest of their names."""
        arrays = self.stored.arrays if self.stored else {}
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    def claim(self, identity: schema.Identity, target: Target, dtype: np.dtype) -> None:
        """Note the identity that `save` will write, and raise `ModelError` if the file holds some other run.

        This must be called before `save`. The stored run must have a matching identity, and `target` must give the
        stored log density at the first chain's position. That is worked out in NumPy, so that a wrong file is refused
        before the sampler is compiled.
        """
        self._identity = json.loads(json.dumps(identity))  # as it would be read back
        if self.stored is None:
            return
        if different := _differences(self.stored, self._identity):
            raise self._file.refusal(
                f"belongs to another model, other data or other settings: it differs in {some(different)}"
            )
        arrays = self.stored.arrays
        with self._file.refusing_damage():
            x = arrays["position"][0]
            found = {"the log density": arrays["log_density"][0]}
            centring = schema.centring_of(arrays, target)

        def expected(apply: host.Apply) -> Figures:
            """This model's log density at x, and its size, which scales the tolerance. `apply` runs each operation."""
            # A model that runs in Python has no NumPy form. `disagreement` skips a NaN, so that model passes here, and
            # its numbers are first compared in `restore`.
            log_density = np.asarray(target.on_host(x, centring, apply) if target.on_host else np.nan)
            return {"the log density": (log_density, abs(log_density))}

        if disagreement(found, expected, dtype):
            raise self._file.refusal(_OTHER_NUMBERS)

    def restore(self, run: Runner) -> None:
        """Check the stored numbers against the run's compiled model, and then load the stored state and draws into it.

        Raises `ModelError` if the numbers differ or the file is damaged. Nothing is loaded if no run is stored, or if
        an old format's run was saved during warm-up and so cannot be resumed.
        """
        if self.stored is None:
            return
        arrays = self.stored.arrays
        # Unlike `claim`, this compares every chain and stored variable. The sampler's own program may have rounded an
        # ill-conditioned model differently from the one that recomputes them, so only half the digits must agree.
        is_float32 = run.engine.compiled.placement.dtype == np.float32
        relative = 1e-4 if is_float32 else 1e-7
        with self._file.refusing_damage():
            for name, value in run.recomputed(arrays).items():
                absolute = _FLOAT32_ROUNDING if is_float32 and name == "log_density" else relative
                stored_value = arrays[name].reshape(value.shape)
                if not np.allclose(value, stored_value, rtol=relative, atol=absolute, equal_nan=True):
                    raise self._file.refusal(_OTHER_NUMBERS)
            if self.stored.is_resumable:
                run.resume(arrays)
                self._file.read_draws(run.draws, run.now.transitions)

    def abandon(self) -> None:
        """Let the next save replace the stored run, whose engine has handed over to another."""
        self.stored = None
        self._file.stamp = None
        self._due = 0.0

    def save(self, run: Runner, *, now: bool = False) -> None:
        """Save the run if a save is due, or at once with `now`. It needs the identity that `claim` noted.

        A failure to write does not stop the run: the first one gives a warning, and later saves try again.
        """
        started = time.monotonic()
        transitions = run.now.transitions
        if not transitions or (started < self._due and not now):
            return
        try:
            if not self._file.is_up_to_date(transitions):
                state = run.stored() | {"hand_overs": np.array(json.dumps(self.hand_overs))}
                self._file.write(self._identity, state, run.draws, transitions)
        except (sqlite3.Error, OSError) as error:
            if not self._has_warned:
                warn(
                    f"{self._file.name} could not be written ({error}); its last save is intact, the "
                    "run goes on in memory, and saving resumes if there is room again"
                )
            self._has_warned = True
        ended = time.monotonic()
        self._due = ended + max(_SECONDS, 10 * (ended - started))  # so that saving takes under a tenth of the time


def _differences(stored: schema.StoredRun, identity: schema.Identity) -> list[str]:
    """The names of the parts of a stored run's identity that differ from `identity`.

    A run may go on under other versions, or on another device. A program changes with the library, so its digest counts
    only under equal versions. The numbers that it gives are always checked.
    """
    ignored = {"versions", "device"}
    if stored.identity.get("versions") != identity["versions"]:
        ignored.add("program")
    different = []
    for name, value in stored.identity.items():
        accepted = value, stored.equivalents.get(name, value)
        subject = name.split()[0]  # an earlier format's "program data" is ignored with "program"
        if subject not in ignored and identity.get(name) not in accepted:
            different.append(name)
    return different
