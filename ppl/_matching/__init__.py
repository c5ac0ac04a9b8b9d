"""New data against a fit: labels, new levels, and what a body does with its rows.

| Files | Job |
|---|---|
| `arguments.py`, `column_types.py` | Find and change the data that a model was called with |
| `probing.py`, `trials.py` | Run the body at one point, on its data and on changed data, and compare the results |
| `rows.py`, `blocks.py`, `outliers.py`, `levels.py` | The test of rows, which gives each site a verdict |
| `recording.py`, `excerpt.py` | What a fit keeps of all that |
| `matching.py` | Line a fit up with a model, by the files below |
| `fitted_rows.py`, `other_model.py`, `gaps.py` | Whether the rows and the body are the fitted ones |
| `draws.py`, `new_levels.py`, `new_rows.py` | Where each entry stands in the fit, and which new data is allowed |
"""
