"""JAX arrays. They never change, so restoring one makes a new one with its sharding."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import msgspec
import numpy as np

from ... import dtypes
from ...dtypes import Array, DType
from ...errors import UsageError
from ...lazy import DecodedTensor, Piece, PiecedTensor, Sharded
from ...tensor import Origin, Shape, Tensor, from_array, lasting
from ...tree import Tagged, Tree
from ..adapter import Arrays, Later
from ..capture import Capture, refuse
from ..plan import Plan

KEY = "jax.key"
_DEFAULT = "default"


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


@functools.cache
def _origin(device: Any) -> Origin:
    on_host = device is None or device.platform == "cpu"
    return Origin("jax", "cpu" if on_host else f"{device.platform}:{device.local_hardware_id or 0}")


def _device(wanted: Any) -> Any:
    """A device or sharding, from itself or from a name such as 'gpu:1'."""
    if not isinstance(wanted, str):
        return wanted
    platform, _, index = wanted.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise UsageError(f"JAX has no device {wanted!r} here ({error}). Choose another.") from error


def values_of(data: jax.Array) -> Tensor:
    """The values of an array that lies on one device."""
    device = next(iter(data.devices()))
    if device.platform == "cpu":
        return from_array(np.asarray(data), _origin(device))  # shares the memory
    # JAX keeps the host copy for as long as the array object lives, so a second object is asked for it.
    tensor = DecodedTensor(data.dtype, data.shape, lambda: np.asarray(jax.device_put(data, device, may_alias=True)))
    tensor.origin = _origin(device)
    return tensor


def _put(host: Array, place: Any, weak: bool) -> jax.Array:
    # With 64-bit types switched off, JAX would narrow them without a word.
    with jax.enable_x64(jax.config.jax_enable_x64 or jax.dtypes.canonicalize_dtype(host.dtype) != host.dtype):
        array = jax.device_put(host, place)
        if weak:  # only the primitive takes the flag
            return jax.lax.convert_element_type_p.bind(array, new_dtype=host.dtype, weak_type=True, sharding=None)
        return array


class _Arrays(Arrays):
    framework = "jax"

    def view(self, value: Any, name: str) -> tuple[Tensor, Hashable, bool]:
        # Only the shape and dtype, which even a donated array still has.
        return Tensor(np.dtype(np.uint32) if is_key(value) else value.dtype, tuple(value.shape)), id(value), False

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise refuse(name, "it has a shape but no values", "Save real arrays, outside of `jax.jit`.")
        if value.is_deleted():
            raise refuse(name, "its buffer was donated", "Put the array that the step returned in the state.")
        if id(value) not in walk.tensors:
            walk.met.append((name, value))  # keeps the id taken
            walk.tensors[id(value)] = self._tensor(jax.random.key_data(value) if is_key(value) else value, name)
        tensor = walk.tensors[id(value)]
        if not is_key(value) and value.weak_type:
            tensor.origin = msgspec.structs.replace(tensor.origin, weak=True)
        return Tagged(KEY, tensor, str(jax.random.key_impl(value))) if is_key(value) else tensor

    def _tensor(self, value: jax.Array, name: str) -> Tensor:
        shards = {tuple(side.start or 0 for side in shard.index): shard for shard in value.addressable_shards}
        if not value.size:
            return from_array(np.empty(value.shape, value.dtype), _origin(None))
        if value.is_fully_replicated and shards:
            return values_of(next(iter(shards.values())).data)
        pieces = [Piece(corner, values_of(shard.data)) for corner, shard in shards.items()]
        tensor: Tensor
        if holders := _holders(value.sharding, value.shape):
            tensor = Sharded(value.dtype, value.shape, pieces, holders)
        else:
            tensor = PiecedTensor(value.dtype, value.shape, pieces, name)
        tensor.origin = pieces[0].tensor.origin if pieces else _origin(None)
        return tensor

    def plan(self, target: Any, stored: Tree, name: str, plan: Plan) -> Later | None:
        if not is_key(target):
            return super().plan(target, stored, name, plan)
        impl = str(target.dtype._impl.name)  # `key_impl` takes no abstract key
        if type(stored) is Tagged and stored.kind == KEY and stored.info != impl:
            plan.mismatch(name, f"the checkpoint has a {stored.info} key, the state a {impl} key")
            return None
        raw = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(target.shape, target.dtype))
        data = super().plan(jax.ShapeDtypeStruct(raw.shape, raw.dtype, sharding=_place(target)), stored, name, plan)
        return data and (lambda: jax.random.wrap_key_data(data(), impl=impl))

    def home(self, origin: Origin) -> Any:
        return _DEFAULT

    def supports(self, dtype: DType) -> bool:
        exotic = ("float6", "float128", "complex256", "complex32", "bcomplex")
        name = dtypes.name(dtype)
        return dtypes.is_number(dtype) and not name.startswith(exotic) and hasattr(jax.numpy, name)

    def allocate(self, source: Tensor, dtype: DType, device: Any, like: Any) -> tuple[Tensor, Later]:
        if device == _DEFAULT or (device == "cpu" and jax.default_backend() == "cpu"):
            place = None  # uncommitted, as a new array is, so that it can meet sharded ones
        else:
            place = _device(device) if device is not None else _place(like)
        # A weak type stays weak, or the first step after a resume would promote and compile differently.
        weak = source.origin.weak and dtype == source.dtype
        if isinstance(place, jax.sharding.Sharding) and (len(place.device_set) > 1 or not place.is_fully_addressable):
            return _allocate_shards(source.shape, dtype, place, weak)
        host = lasting(source.shape, dtype)
        return from_array(host), functools.cache(lambda: _put(host, place, weak))


@functools.lru_cache(maxsize=256)
def _holders(sharding: Any, shape: Shape) -> int:
    """As `Sharded` counts them: 0 if every process has all of the array, 1 if processes have blocks in common."""
    if sharding.is_fully_addressable or not math.prod(shape):
        return 0
    held: dict[int, set[Shape]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        held.setdefault(device.process_index, set()).add(tuple(side.start or 0 for side in index))
    blocks, total = len(set().union(*held.values())), sum(map(len, held.values()))
    return 0 if total == blocks * jax.process_count() else len(held) if total == blocks else 1


def _allocate_shards(shape: Shape, dtype: DType, sharding: Any, weak: bool) -> tuple[Tensor, Later]:
    """Memory for only the blocks that this process's devices have, each once."""
    hosts: dict[Shape, Array] = {}
    corners = {}
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        sides = [range(length)[side] for side, length in zip(index, shape)]
        corner = corners[device] = tuple(side.start for side in sides)
        if corner not in hosts:
            hosts[corner] = lasting(tuple(map(len, sides)), dtype)

    def assemble() -> jax.Array:
        places = (jax.sharding.SingleDeviceSharding(device, memory_kind=sharding.memory_kind) for device in corners)
        shards = [_put(hosts[corner], place, weak) for corner, place in zip(corners.values(), places)]
        with jax.enable_x64(jax.config.jax_enable_x64 or jax.dtypes.canonicalize_dtype(dtype) != dtype):
            return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)

    pieces = [Piece(corner, from_array(host)) for corner, host in hosts.items()]
    return Sharded(dtype, shape, pieces, _holders(sharding, shape)), functools.cache(assemble)


def _place(like: Any) -> Any:
    return like.sharding if getattr(like, "committed", True) else None


ARRAYS = _Arrays()
