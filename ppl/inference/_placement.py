"""Where the chains run: on which devices, in what precision, and whether as threads or as one vector."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import DTypeLike

from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError, SamplingError

# Threads are faster on a CPU even for hundreds of chains. Tests set this, to run there what an accelerator would.
VECTORISE_ON_CPU = False
_TO_INSTALL = {
    "gpu": 'install JAX with CUDA, pip install "ppl-hmc[cuda]", on a machine with an NVIDIA GPU',
    "tpu": 'pip install "jax[tpu]" on a TPU machine',
    "cpu": 'add "cpu" to JAX_PLATFORMS',
}
Device: TypeAlias = "str | jax.Device | Sequence[jax.Device] | None"


@dataclass(frozen=True)
class Placement:
    """The devices of a run, its precision, and how its chains are laid out."""

    devices: tuple[jax.Device, ...]
    dtype: np.dtype
    chains: int
    vectorised: bool  # whether the chains run as one vector, and not on threads
    shards_rows: bool = False  # whether the data's rows are split over the devices, in place of the chains
    fallback: "Placement | None" = None  # the CPU, if the user chose no device and JAX's default is an accelerator

    @property
    def choices(self) -> list["Placement"]:
        """Where the run may go, the CPU first."""
        return [self.fallback, replace(self, fallback=None)] if self.fallback else [self]

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def shared(self) -> Sharding:
        """The sharding for what every chain reads."""
        return self._sharding()

    @property
    def by_chain(self) -> Sharding:
        return self.shared if self.shards_rows else self._sharding("devices")

    @property
    def by_row(self) -> Sharding:
        """The sharding for data whose axes start with (block of rows, device). It is split only with `shards_rows`."""
        return self._sharding(None, "devices") if self.shards_rows else self.shared

    def typed(self, tree: PyTree) -> PyTree:
        """The arrays in the precision of the run."""
        return jax.tree.map(lambda a: a.astype(self.dtype, copy=False) if a.dtype.kind == "f" else a, tree)

    def shared_types(self, tree: PyTree) -> PyTree:
        """The shapes and types of some arrays, as they are when every device has all of each."""
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.shared), tree)

    def _sharding(self, *axes: str | None) -> Sharding:
        """The sharding that splits the axis marked "devices" over the devices, and copies along any other."""
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(Mesh(np.array(self.devices), ("devices",)), PartitionSpec(*axes))

    def __str__(self) -> str:
        name = self.platform if self.on_cpu else f"{self.platform} ({self.devices[0].device_kind})"
        return name if len(self.devices) == 1 else f"{len(self.devices)} × {name}"


def place(device: Device, dtype: DTypeLike | None, chains: int, in_lockstep: bool, shard: str = "chains") -> Placement:
    """The placement that a user's arguments ask for. Wrong ones raise `ModelError`.

    `in_lockstep` says that the sampler's chains must all take the same steps, and so must be vectorised.
    """
    devices = _devices(device)
    if not isinstance(shard, str) or shard not in ("chains", "rows"):
        raise ModelError(f'shard must be "chains" or "rows", not {shard!r}')
    if shard == "chains" and chains % len(devices):
        raise ModelError(f"chains={chains} cannot be split evenly over {len(devices)} devices; use a multiple")
    is_accelerator = devices[0].platform != "cpu"
    vectorised = in_lockstep or len(devices) > 1 or is_accelerator or VECTORISE_ON_CPU
    fallback = None
    if is_accelerator and device is None and jax.config.jax_default_device is None:
        with contextlib.suppress(ModelError):  # JAX_PLATFORMS may leave the CPU out
            fallback = place("cpu", dtype, chains, in_lockstep)
    shards_rows = shard == "rows" and len(devices) > 1
    return Placement(devices, _dtype(dtype), chains, vectorised, shards_rows, fallback)


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Turn XLA's error for a device that is out of memory into one that gives the remedy."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, SamplingError) as error:
        _, found, details = str(error).partition("RESOURCE_EXHAUSTED: ")
        if not found:
            raise
        raise SamplingError(
            f"the device ran out of memory ({details.splitlines()[0]}). Use fewer chains, store fewer variables with "
            'keep=, or pass dtype="float32". On an accelerator, stop whatever else holds its memory, split the rows '
            'over several with shard="rows", or pass device="cpu"'
        ) from error


def _devices(device: Device) -> tuple[jax.Device, ...]:
    """The devices that `device=` names. A kind such as "gpu" means its first device, and None means JAX's default."""
    if device is None:
        device = jax.config.jax_default_device
    if device is None:
        return (jax.local_devices()[0],)
    if isinstance(device, str) and device in _TO_INSTALL:
        try:
            return (jax.local_devices(backend=device)[0],)
        except RuntimeError as error:
            raise ModelError(f'device="{device}": JAX finds none; {_TO_INSTALL[device]}') from error
    devices = tuple(device) if isinstance(device, list | tuple) else (device,)
    are_devices = all(isinstance(each, jax.Device) for each in devices)
    if not are_devices or len({each.platform for each in devices}) != 1:
        raise ModelError(
            f'device must be "cpu", "gpu", "tpu", a JAX device or a list of one kind of them, not {device!r}'
        )
    if len(set(devices)) < len(devices):
        raise ModelError("device lists the same device twice; list each once")
    return devices


def _dtype(dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        return np.dtype(jax.dtypes.canonicalize_dtype(float))
    for allowed in np.dtype("float32"), np.dtype("float64"):
        is_named = isinstance(dtype, str) and dtype == allowed.name
        if is_named or (isinstance(dtype, type | np.dtype) and allowed == dtype):
            return allowed
    raise ModelError(f'dtype must be "float32" or "float64", not {dtype!r}')
