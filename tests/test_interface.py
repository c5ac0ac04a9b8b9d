"""The public interface. Whatever is listed here stays: entries may be added, never changed or removed."""

import inspect
import json
import pkgutil

import ppl
from tests.helpers import ROOT

MODULES = [ppl, ppl.ad, ppl.distributions, ppl.distributions.supports, ppl.inference, ppl.special]


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))


def interface():
    found = {}
    for module in MODULES:
        for name in module.__all__:
            value = getattr(module, name)
            plain = not callable(value) or value is ppl.Model or getattr(value, "_is_protocol", False)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            found[f"{module.__name__}.{name}"] = (
                value.__base__.__name__ if is_error else "" if plain else signature(value)
            )
    for owner in (ppl.Model, ppl.LogDensity, ppl.ad.Backend, ppl.distributions.Distribution):
        for name, member in vars(owner).items():
            if not name.startswith("_"):
                found[f"{owner.__name__}.{name}"] = signature(member) if callable(member) else ""
    return found


def test_the_public_interface_is_pinned():
    assert interface() == json.loads((ROOT / "tests" / "fixtures" / "interface.json").read_text())


def test_nothing_else_looks_public():
    modules = {info.name for info in pkgutil.walk_packages(ppl.__path__, "ppl.") if "._" not in info.name}
    assert modules == {module.__name__ for module in MODULES[1:]}
    for module in MODULES:
        assert {name for name in vars(module) if not name.startswith("_")} == set(module.__all__) - {"__version__"}


def test_the_reference_lists_every_name():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "distributions.md"))
    assert not [name for name in interface() if name.split(".")[-1] not in manual]
