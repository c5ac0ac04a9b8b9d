"""Where the chains run: on which devices, in what precision, and whether as threads or as one vector."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from numpy.typing import DTypeLike

from ppl._utils.arrays import PyTree
from ppl._utils.errors import ModelError

# Threads are faster on a CPU even for hundreds of chains; `benchmarks.accelerator --layouts` compares the two.
VECTORISE_ON_CPU = False
_WORTH_AN_ACCELERATOR = 2**22  # operations in one step of all the chains
_TO_INSTALL = {
    "gpu": 'install JAX with CUDA, pip install "ppl-hmc[cuda]", on a machine with an NVIDIA GPU',
    "tpu": 'pip install "jax[tpu]" on a TPU machine',
    "cpu": 'add "cpu" to JAX_PLATFORMS',
}
Device: TypeAlias = "str | jax.Device | Sequence[jax.Device] | None"


@dataclass(frozen=True)
class Placement:
    devices: tuple[Any, ...]
    dtype: np.dtype
    chains: int
    vectorised: bool
    shards_rows: bool = False  # over the devices, in place of the chains
    fallback: "Placement | None" = None  # the CPU, if the user chose no device and JAX's default is an accelerator

    def for_gradients_of(self, operations: float) -> "Placement":
        """An accelerator waits for each of a step's many small kernels, so a CPU is quicker until they have work."""
        return self.fallback if self.fallback and self.chains * operations < _WORTH_AN_ACCELERATOR else self

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def shared(self) -> Sharding:
        """The sharding for what every chain reads."""
        return self._sharding()

    @property
    def by_chain(self) -> Sharding:
        return self.shared if self.shards_rows else self._sharding("devices")

    @property
    def by_row(self) -> Sharding:
        """The sharding for arrays by block of rows and device."""
        return self._sharding(None, "devices") if self.shards_rows else self.shared

    def typed(self, tree: PyTree) -> PyTree:
        """The arrays in the precision of the run."""
        return jax.tree.map(lambda a: a.astype(self.dtype, copy=False) if a.dtype.kind == "f" else a, tree)

    def shared_types(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=self.shared), tree)

    def _sharding(self, *axes: str | None) -> Sharding:
        if len(self.devices) == 1:
            return jax.sharding.make_single_device_sharding(self.devices[0])
        return NamedSharding(Mesh(np.array(self.devices), ("devices",)), PartitionSpec(*axes))

    def __str__(self) -> str:
        device = self.devices[0]
        name = device.platform if self.on_cpu else f"{device.platform} ({device.device_kind})"
        return name if len(self.devices) == 1 else f"{len(self.devices)} × {name}"


def place(device: Device, dtype: DTypeLike | None, chains: int, in_lockstep: bool, shard: str = "chains") -> Placement:
    devices = _devices(device)
    if not isinstance(shard, str) or shard not in ("chains", "rows"):
        raise ModelError(f'shard must be "chains" or "rows", not {shard!r}')
    if shard == "chains" and chains % len(devices):
        raise ModelError(f"chains={chains} cannot be split evenly over {len(devices)} devices; use a multiple")
    vectorised = in_lockstep or len(devices) > 1 or devices[0].platform != "cpu" or VECTORISE_ON_CPU
    fallback = None
    if device is None and jax.config.jax_default_device is None and devices[0].platform != "cpu" and not in_lockstep:
        with contextlib.suppress(ModelError):  # JAX_PLATFORMS may leave the CPU out
            fallback = place("cpu", dtype, chains, in_lockstep)
    return Placement(devices, _dtype(dtype), chains, vectorised, shard == "rows" and len(devices) > 1, fallback)


def _devices(device: Any) -> tuple[Any, ...]:
    device = jax.config.jax_default_device if device is None else device
    if device is None:
        return (jax.local_devices()[0],)
    if isinstance(device, str) and device in _TO_INSTALL:
        try:
            return (jax.local_devices(backend=device)[0],)
        except RuntimeError as error:
            raise ModelError(f'device="{device}": JAX finds none; {_TO_INSTALL[device]}') from error
    devices = tuple(device) if isinstance(device, list | tuple) else (device,)
    if not all(isinstance(d, jax.Device) for d in devices) or len({d.platform for d in devices}) != 1:
        raise ModelError(
            f'device must be "cpu", "gpu", "tpu", a JAX device or a list of one kind of them, not {device!r}'
        )
    if len(set(devices)) < len(devices):
        raise ModelError("device lists the same device twice; list each once")
    return devices


def _dtype(dtype: Any) -> np.dtype:
    if dtype is None:
        return np.dtype(jax.dtypes.canonicalize_dtype(float))
    for allowed in map(np.dtype, ("float32", "float64")):
        if isinstance(dtype, str) and dtype != allowed.name:
            continue
        if isinstance(dtype, str | type | np.dtype) and allowed == dtype:
            return allowed
    raise ModelError(f'dtype must be "float32" or "float64", not {dtype!r}')
