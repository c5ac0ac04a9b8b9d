"""Pytrees of unknowns, such as a network's weights. Each array in one is a variable, named by its path."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from ppl._utils.arrays import PyTree, Shape, Tensor
from ppl._utils.errors import ModelError, brief, some

Selection: TypeAlias = str | Sequence[str] | None  # one variable or several, or None for all


class TreeTemplate:
    """The structure of a user's pytree, and the name and shape of each of its unknowns.

    An unknown is a leaf that holds floats. A function or a text, such as a network's activation, stays as it is.
    Any other leaf is refused.

    Args:
        like: the pytree, whose values are not read.
        root: what each name starts with; it may be empty.
        where: the user's call, for messages.
    """

    def __init__(self, like: PyTree, root: str, where: str) -> None:
        try:
            leaves, self._structure = jax.tree.flatten_with_path(like)
        except (TypeError, ValueError) as error:  # as for a dict whose keys cannot be sorted
            raise ModelError(f"{where}: like is not a pytree that JAX can take apart: {error}") from error
        _refuse_floats_of_layers(like, root, where)
        self.shapes: dict[str, Shape] = {}
        self.leaves: dict[str, object] = {}
        # By leaf, the function or text that stays as it is, or None for an unknown.
        self._settings = [leaf if _is_setting(leaf) else None for _, leaf in leaves]
        for path, leaf in leaves:
            if _is_setting(leaf):
                continue
            name = _leaf_name(root, path)
            if name in self.shapes:
                raise ModelError(f'{where}: two leaves of like have the path "{name}"; rename a key of one')
            self.shapes[name] = _shape_of_unknown(leaf, name, where)
            self.leaves[name] = leaf
        if not self.shapes:
            raise ModelError(f"{where}: like has no arrays; pass a pytree with an array of floats for each unknown")

    def filled(self, arrays: Iterable[Tensor]) -> PyTree:
        """The pytree with these arrays for its unknowns, which come in the order of `shapes`."""
        remaining = iter(arrays)
        leaves = [next(remaining) if setting is None else setting for setting in self._settings]
        return jax.tree.unflatten(self._structure, leaves)

    def has_structure_of(self, value: PyTree) -> bool:
        """Whether a value is a whole pytree of this kind. A bare array is not taken for one."""
        is_leaf = jax.tree_util.treedef_is_leaf(self._structure)
        return not is_leaf and operator.eq(jax.tree.structure(value), self._structure)


def _leaf_name(root: str, path: KeyPath) -> str:
    """The root and the keys of a path, joined by dots. A slash becomes a dot, since netCDF reads it as a folder."""
    keys = [jax.tree_util.keystr((key,), simple=True).replace("/", ".") for key in path]
    return ".".join([root, *keys] if root else keys)


def _is_setting(leaf: object) -> bool:
    """Whether a leaf is a text or a function. A callable object with no name may hide arrays, and does not count."""
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, str | functools.partial)


def _shape_of_unknown(leaf: object, name: str, where: str) -> Shape:
    """The shape of a float or an array of floats. Any other leaf is refused."""
    if isinstance(leaf, float):
        return ()
    if isinstance(leaf, np.ndarray | np.generic | jax.Array | jax.ShapeDtypeStruct):
        if jax.dtypes.issubdtype(leaf.dtype, jnp.floating):
            return tuple(leaf.shape)
        found = f"an array of {leaf.dtype}"
    else:
        found = brief(leaf)
    raise ModelError(
        f'{where}: the leaf "{name}" of like is {found}, but an unknown is an array of floats, such as '
        "np.zeros(shape). Leave any other part out, as eqx.partition(tree, eqx.is_inexact_array) does; and register a "
        "class of your own with jax.tree_util.register_dataclass"
    )


def _refuse_floats_of_layers(like: PyTree, root: str, where: str) -> None:
    """Refuse a Python float within a layer of a network, which could be a weight, or a setting such as a rate."""
    for outer_path, layer in jax.tree.leaves_with_path(like, is_leaf=callable):
        if not callable(layer):
            continue
        for path, leaf in jax.tree.leaves_with_path(layer):
            if type(leaf) is float:
                raise ModelError(
                    f'{where}: the leaf "{_leaf_name(root, (*outer_path, *path))}" of like is a Python float in a '
                    "layer, so it may be a weight or a setting; make a weight an array, and a setting a static field"
                )


def by_leaf(values: Mapping[str, PyTree], names: Collection[str]) -> dict[str, PyTree]:
    """A user's values, with each tree of variables taken apart into its leaves.

    If "net.w" is among `names`, {"net": {"w": 1}} becomes {"net.w": 1}. A key that is no variable and no tree of them
    stays as it is, for the caller to refuse.
    """
    found: dict[str, PyTree] = {}
    for key, value in values.items():
        is_tree = key not in names and _names_under(key, names)
        found |= named_leaves(value, key, names) if is_tree else {key: value}
    return found


def named_leaves(tree: PyTree, root: str, names: Collection[str]) -> dict[str, PyTree]:
    """The values in a tree, by their paths. Whatever stands at one of `names` is one value, even if it is a list."""

    def is_variable(path: KeyPath, _: PyTree) -> bool:
        return _leaf_name(root, path) in names

    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_variable, is_leaf_takes_path=True)
    return {_leaf_name(root, path): leaf for path, leaf in leaves if not _is_setting(leaf)}


def selected(selection: Selection, names: Collection[str], argument: str) -> list[str]:
    """The variables that a user asks for, in the order of `names`. The name of a tree stands for all of its leaves.

    An empty selection or an unknown name is refused, in a message that calls the selection `argument`.
    """
    if selection is None:
        return list(names)
    is_list = isinstance(selection, Iterable) and not isinstance(selection, str)
    asked = list(selection) if is_list else [selection]
    matches = [[name] if name in list(names) else _names_under(name, names) for name in asked]
    if not asked or not all(matches):
        raise ModelError(f"{argument} must name some of {some(map(repr, names), 20)}, not {selection!r}")
    wanted = {name for match in matches for name in match}
    return [name for name in names if name in wanted]


def is_selected(name: str, selection: Collection[str]) -> bool:
    """Whether a variable is listed, or lies in a tree that is."""
    return any(name == each or name.startswith(f"{each}.") for each in selection)


def _names_under(root: object, names: Collection[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{root}.")]
