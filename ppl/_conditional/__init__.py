"""The unknowns that a fit lacks: their conditional given what was seen, and the likelihood with them integrated out.

| File | Job |
|---|---|
| `unknowns.py`, `units.py` | Which terms read which unknown entries, and the independent *units* that those fall into |
| `joint.py`, `batches.py` | The log joint of each unit, compiled for a batch of the fit's draws |
| `laplace.py`, `proposal.py` | Each unit's modes, and a distribution near its conditional |
| `given.py`, `drawing.py` | For a prediction: which outcomes are evidence, and draws given them |
| `rows.py`, `integrating.py` | For a score: what to integrate out, and the integrals |
"""
