"""The public interface. A released call keeps working, unless the changelog gives its upgrade step."""

import inspect
import json
import pkgutil
import re

import pytest

import ppl
from tests.helpers import MODULES, ROOT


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
    families = (getattr(ppl.distributions, name) for name in ("Distribution", "HMM", "Mixture", "StateSpace"))
    for owner in (ppl.Model, ppl.LogDensity, ppl.ad.Backend, *families):
        for name in dir(owner):
            if not name.startswith("_") and (member := getattr(owner, name)) is not None:
                found[f"{owner.__name__}.{name}"] = signature(member) if callable(member) else ""
    return found


def parameters(text):
    """A pinned signature, as objects. Its defaults are plain literals."""
    return inspect.signature(eval(f"(lambda {text[1:-1]}: None)")).parameters


def breaks(released, current):
    """Why a call that bound to the released signature would not bind, or would mean something else, now."""
    if not released.startswith("(") or not current.startswith("("):
        return [] if released == current else ["it is another kind of thing"]
    old, new = parameters(released), parameters(current)
    added = [p for name, p in new.items() if name not in old and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    found = [f"{p.name} is required" for p in added if p.default is p.empty]
    for place, (name, p) in enumerate(old.items()):
        now = new.get(name)
        if now is None or now.kind not in (p.kind, p.POSITIONAL_OR_KEYWORD):
            found.append(f"{name} is gone")
        elif p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD) and list(new).index(name) != place:
            found.append(f"{name} has moved")
        elif p.default is not p.empty and now.default != p.default:
            found.append(f"{name} has another default")
    return found


def test_every_released_call_still_binds():
    current, released = interface(), json.loads((ROOT / "tests" / "fixtures" / "interface.json").read_text())
    broken = {
        name: breaks(text, current[name]) if name in current else ["it is gone"] for name, text in released.items()
    }
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert not {name: why for name, why in broken.items() if why and f"`{name}` has changed" not in changelog}


@pytest.mark.parametrize(
    ("current", "is_broken"),
    [
        ("(a, b=1, *, c=None, d=2)", False),
        ("(a=0, b=1, c=None)", False),
        ("(a, b=1, *, c=None, d)", True),
        ("(a, d=2, b=1, *, c=None)", True),
        ("(a, *, b=1, c=None)", True),
        ("(a, b=2, *, c=None)", True),
        ("(a, b=1)", True),
    ],
)
def test_what_counts_as_a_break(current, is_broken):
    assert bool(breaks("(a, b=1, *, c=None)", current)) == is_broken


def test_nothing_else_looks_public():
    modules = {info.name for info in pkgutil.walk_packages(ppl.__path__, "ppl.") if "._" not in info.name}
    assert modules == {module.__name__ for module in MODULES[1:]}
    for module in MODULES:
        assert {name for name in vars(module) if not name.startswith("_")} == set(module.__all__) - {"__version__"}


def test_the_reference_lists_every_name():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("api.md", "distributions.md"))
    entries = [line.split("|")[1] if line.startswith("|") else line for line in manual.splitlines()]
    tables = " ".join(re.findall(r"`([^`]*)`", " ".join(entry for entry in entries if "```" not in entry)))
    listed = set(re.findall(r"\w+", tables)) | set(re.findall(r"^(\w+)\(", manual, re.MULTILINE))
    methods = set(re.findall(r"`(\w+)(?:\([^`]*\))?`", manual))
    assert not [n for n in interface() if n.split(".")[-1] not in (listed if n.startswith("ppl.") else methods)]


def test_the_reference_shows_each_signature_as_it_is():
    page = (ROOT / "docs" / "api.md").read_text()
    in_blocks = re.findall(r"^(\w+)(\(.*?\))$", "".join(re.findall(r"```text\n(.*?)```", page, re.S)), re.M | re.S)
    first_cells = " ".join(line.split("|")[1] for line in page.splitlines() if line.startswith("|"))
    shown = dict(in_blocks + re.findall(r"`(\w+)(\([^`]*\))`", first_cells))
    actual = {name.split(".")[-1]: text for name, text in interface().items() if name.startswith("ppl.")}
    assert {"sample", "NUTS", "loo"} <= set(shown)
    assert not {name: actual[name] for name, text in shown.items() if parameters(text) != parameters(actual[name])}
