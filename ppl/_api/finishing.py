"""Turn the draws that a run stored into those that a model's fit holds.

Groups are a fit's datasets by name, and a layout describes a model's sites. Derived variables are made after sampling:
the discrete parameters that were summed out, the `draw` sites, and what follows from those.
"""

import json
from collections.abc import Collection

from ppl._fit.fit import Groups, dataset
from ppl._fit.restating import as_reported, with_checksum, with_parameters
from ppl._language.layout import Layout
from ppl._matching.recording import record_of
from ppl._model import Model
from ppl._prediction.derived import derived
from ppl._prediction.model_checks import failed_checks


def finish(groups: Groups, model: Model, layout: Layout, wanted: Collection[str], seed: int, is_fold: bool) -> None:
    """Finish the groups of draws in place: derive the variables that the run did not make, and keep those wanted.

    A formula's parameters are replaced by the variables that it reports, and each chain gets a checksum of the model's
    constants. The posterior also notes each `ppl.check` that fails. It records the model and the data that it was
    fitted to, unless it is a fold, which is a refit to some of the data for a score.
    """
    needed = {*wanted, *layout.summed} if layout.of_kind("check") else wanted  # a check may read a discrete parameter
    to_derive = [name for name in layout.derived if name in needed]
    for key in "warmup_posterior", "posterior":
        if key not in groups:
            continue
        draws = groups[key]
        chains = draws.sizes["chain"]
        length = draws.sizes["draw"]
        values = {str(name): variable.values for name, variable in draws.items()}
        if to_derive:
            values |= derived(model, layout, values, (chains, length), to_derive, seed)
        if to_derive or len(values) > len(wanted):
            kept = dataset({name: values[name] for name in wanted}, layout)
            draws = kept.assign_coords(draws["chain"].coords).assign_attrs(draws.attrs)
        if key == "posterior":
            parameters = {
                name: array.reshape(-1, *array.shape[2:])
                for name, array in values.items()
                if layout.sites[name].kind == "param" and array.size
            }
            if failed := failed_checks(model, layout, parameters, chains * length):
                draws.attrs["failed_checks"] = json.dumps([site.message for site in failed])
            if not is_fold:
                record_of(model, layout, with_parameters(draws, layout)).write(draws)
        groups[key] = with_checksum(as_reported(draws, layout), layout)
