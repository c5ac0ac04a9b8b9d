"""New data against a fit: labels, new levels, and what a body does with its rows.

The files share these terms:

| Term | Means |
|---|---|
| Body | The function that `@model` decorates |
| Point | One value of every parameter, taken from a draw of the fit, at which all the tests run |
| Probe | A body at the point, which gives the arguments of each distribution and each derived value, by *key* |
| Trial | A probe on changed data, compared with the probe on the data as it is |
| Extent | One axis of the outcomes, usually the rows, with its *members*: the arguments that run along it |
| Cause | Why a key's rows are not *apart*, that is, why one row does not come out the same without the others |
| Verdict | The extents with their causes, and what each parameter's axes follow |
| Block | Consecutive rows that the body takes together, such as the alternatives of one choice |
| Signature | The shape and a weighted sum of an array, by which it is known again |
| Excerpt | A few of the fitted rows, which the fit keeps |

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
