"""Data parallelism over devices and hosts, through `jax.sharding` alone."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .._core.checks import is_key

AXIS = "batch"


class Devices:
    """Weights are copied to every device and each batch is split between them.

    The program is the same as on one device and the compiler adds the communication, so
    anything that looks across a batch, such as a coupling or a group, still sees all of it.
    """

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        devices = jax.devices() if devices is None else devices
        if len(devices) == 0:
            raise ValueError("`devices` is empty. Pass some of jax.devices(), or leave it out.")
        if jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError(
                "This call makes its own mesh. Make it outside `jax.set_mesh`, and choose its "
                "devices with `devices=`."
            )
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.alone = jax.device_count() == 1
        self.hosts = len({device.process_index for device in devices})
        self.is_first = jax.process_index() == min(device.process_index for device in devices)

    def put(self, tree: PyTree, split_axis: int | None = None) -> PyTree:
        """Copy arrays that every host holds to the devices, split along an axis if it divides."""

        def put(leaf: Any) -> Any:
            if is_key(leaf):
                data = put(jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
            if not eqx.is_array(leaf):
                return leaf
            if self.alone:
                # A weakly typed array would change type in the first step and compile twice.
                return jax.device_put(np.asarray(leaf) if getattr(leaf, "weak_type", 0) else leaf)
            array = np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            sharding = self._sharding(array, split_axis)
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return jax.tree.map(put, tree)

    def constrain(self, tree: PyTree[Array], split_axis: int | None = None) -> PyTree[Array]:
        """Inside `jit`, lay arrays out as `put` would."""
        if self.alone:
            return tree
        shardings = jax.tree.map(lambda leaf: self._sharding(leaf, split_axis), tree)
        return jax.lax.with_sharding_constraint(tree, shardings)

    def local(self, tree: PyTree) -> PyTree:
        """Ordinary arrays on this host's default device, from copies on every device."""

        def fetch(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf
            copy = leaf.addressable_data(0)
            return copy if is_key(leaf) else jax.device_put(np.asarray(copy))

        return tree if self.alone else jax.tree.map(fetch, tree)

    def gather(self, *values: float) -> np.ndarray:
        """A row of these numbers from each host, so that all can take the same decision."""
        row = np.array(values, np.float64)
        if self.hosts == 1:
            return row[None]
        return np.asarray(multihost_utils.process_allgather(row.view(np.uint32))).view(np.float64)

    def _sharding(self, array: Any, axis: int | None) -> NamedSharding:
        if axis is None or array.ndim <= axis or array.shape[axis] % self.mesh.size:
            return NamedSharding(self.mesh, PartitionSpec())
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))
