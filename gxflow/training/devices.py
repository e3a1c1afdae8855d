"""Data parallelism and FSDP over devices and hosts, through `jax.sharding` alone."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from .._core.checks import Shape, is_key

AXIS = "batch"

#: From an array's shape, the axes along which it may be split, in order of preference.
Layout = Callable[[Shape], Sequence[int]]


def whole(shape: Shape) -> Sequence[int]:
    return ()


def by_rows(shape: Shape) -> Sequence[int]:
    return range(len(shape))[:1]


def by_rows_of_each_batch(shape: Shape) -> Sequence[int]:
    return range(len(shape))[1:2]


def _by_longest_axis(shape: Shape) -> Sequence[int]:
    return sorted(range(len(shape)), key=lambda axis: -shape[axis])


class Devices:
    """Each batch is split between the devices. Over a user's `mesh`, so is the state.

    The program is the same as on one device and the compiler adds the communication, so
    anything that looks across a batch, such as a coupling or a group, still sees all of it.
    An array that the devices do not divide is held whole on each.
    """

    def __init__(self, devices: Sequence[Any] | None = None, mesh: Mesh | None = None) -> None:
        if mesh is not None and (devices is not None or not isinstance(mesh, Mesh)):
            raise ValueError("Pass `devices`, or a `mesh` from jax.make_mesh, and not both.")
        if devices is None:
            devices = jax.devices() if mesh is None else list(mesh.devices.flat)
        if len(devices) == 0:
            raise ValueError("`devices` is empty. Pass some of jax.devices(), or leave it out.")
        if jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().empty:
            raise ValueError(
                "This call sets its own mesh. Make it outside `jax.set_mesh`, and choose its "
                "devices with `devices=` or `mesh=`."
            )
        self.mesh = Mesh(np.array(devices), (AXIS,))
        self.alone = len(devices) == 1
        self.state_layout: Layout = whole if mesh is None else _by_longest_axis
        self.hosts = len({device.process_index for device in devices})
        self.is_first = jax.process_index() == min(device.process_index for device in devices)
        # Naming the default device would commit arrays to it, and compile their uses again.
        first = self.mesh.local_devices[0]
        self._home = None if first == jax.local_devices()[0] else first

    def as_default(self) -> contextlib.AbstractContextManager:
        """A context in which new arrays and defaults belong to these devices."""
        return contextlib.nullcontext() if self._home is None else jax.default_device(self._home)

    def put(self, tree: PyTree, layout: Layout = whole) -> PyTree:
        """Spread arrays that every host holds over the devices."""

        def put(leaf: Any) -> Any:
            if getattr(leaf, "weak_type", False):  # it would change type and compile twice
                leaf = np.asarray(leaf)
            if self.alone:
                return jax.device_put(leaf, self._home)
            sharding = self._sharding(leaf.shape, layout)
            if self.hosts == 1 or getattr(leaf, "sharding", None) == sharding:
                return jax.device_put(leaf, sharding)
            array = np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        return _map_arrays(put, tree)

    def constrain(self, tree: PyTree[Array], layout: Layout = whole) -> PyTree[Array]:
        """Inside `jit`, lay arrays out as `put` would."""
        if self.alone:
            return tree
        return _map_arrays(
            lambda a: jax.lax.with_sharding_constraint(a, self._sharding(a.shape, layout)), tree
        )

    def local(self, tree: PyTree) -> PyTree:
        """Whole arrays on this host's first device. Nothing passes through the host."""
        return tree if self.alone else _map_arrays(self._local, tree)

    def addressable(self, tree: PyTree) -> PyTree:
        """Arrays that this host can read alone. Those split between hosts move to its memory."""

        def fetch(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array) or leaf.is_fully_replicated:
                return self._local(leaf)
            return leaf if leaf.is_fully_addressable else np.asarray(self._local(leaf))

        return tree if self.alone else _map_arrays(fetch, tree)

    def _local(self, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        if not leaf.is_fully_replicated:
            leaf = jax.device_put(leaf, self._sharding(leaf.shape, whole))
        return leaf.addressable_data(0)

    def gather(self, *values: float) -> np.ndarray:
        """A row of these numbers from each host, so that all can take the same decision."""
        row = np.array(values, np.float64)
        if self.hosts == 1:
            return row[None]
        return np.asarray(multihost_utils.process_allgather(row.view(np.uint32))).view(np.float64)

    def _sharding(self, shape: Shape, layout: Layout) -> NamedSharding:
        for axis in layout(shape):
            if shape[axis] % self.mesh.size == 0:
                return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))
        return NamedSharding(self.mesh, PartitionSpec())


def copied(tree: PyTree, which: PyTree[bool]) -> PyTree:
    """Fresh buffers on the same devices, which a step that donates the old ones leaves alone."""
    chosen, rest = eqx.partition(tree, which)

    def copy(array: Array) -> Array:
        # `device_put` compiles nothing, but cannot reach other hosts.
        return (
            jax.device_put(array, may_alias=False) if array.is_fully_addressable else array.copy()
        )

    return eqx.combine(_map_arrays(copy, chosen), rest)


def _map_arrays(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    def apply(leaf: Any) -> Any:
        if is_key(leaf):
            data = function(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        return function(leaf) if eqx.is_array(leaf) else leaf

    return jax.tree.map(apply, tree)
