"""NumPy arrays and random generators."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .. import dtypes
from ..dtypes import DType
from ..tensor import COMMON, NUMPY, BufferTensor, Origin, Tensor, address, from_array, lasting
from ..tree import Tagged, Tree
from .adapter import Adapter, Arrays, Container, Later
from .capture import Capture, refuse
from .python.leaves import Scalar
from .python.stateful import Generator

_BIG_ENDIAN = Origin(big_endian=True)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class _Arrays(Arrays):
    framework = "numpy"

    def view(self, value: Any, name: str) -> tuple[Tensor, Hashable, bool]:
        # With many small arrays, the number of calls for each decides the speed.
        if type(value) is np.ndarray and (dtype := value.dtype) in COMMON and value.flags.c_contiguous and value.size:
            data, shape = value.data.cast("B"), value.shape
            return BufferTensor(dtype, shape, data), (address(data), shape, dtype), not data.readonly
        array = np.asarray(value)
        tensor = from_array(array, _BIG_ENDIAN if array.dtype.byteorder == ">" else NUMPY)
        if tensor.data:
            return tensor, (address(tensor.data), array.shape, array.dtype), not tensor.data.readonly
        tensor.owner = value  # type: ignore[attr-defined]
        identity = (array.ctypes.data, array.shape, array.strides, array.dtype) if array.size else id(value)
        broadcast = array.size and any(not step and n > 1 for step, n in zip(array.strides, array.shape))
        return tensor, identity, not broadcast and array.flags.writeable

    def capture(self, value: Any, name: str, walk: Capture) -> Tree:
        dtype = value.dtype
        if not dtypes.is_storable(dtype):
            raise refuse(name, f"the dtype {dtype} cannot be stored", "Split it into arrays of plain dtypes.")
        if dtype.kind == "O" and not all(issubclass(cls, str | bytes) for cls in set(map(type, value.flat))):
            raise refuse(name, "an object array may hold only str and bytes", "Use `.tolist()` or `.astype()`.")
        return super().capture(value, name, walk)

    def allocate(self, source: Tensor, dtype: DType, device: Any, like: Any) -> tuple[Tensor, Later]:
        if like is not None:
            array = lasting(source.shape, like.dtype if like.dtype.byteorder == ">" else dtype)
        else:
            array = lasting(source.shape, dtype.newbyteorder(">") if source.origin.big_endian else dtype)
        return from_array(array), lambda: array


class _Masked(Container):
    mutable = False

    def items(self, value: Any) -> dict[str, Any]:
        return {
            "data": value.data,
            "mask": np.array(np.ma.getmaskarray(value)),
            "fill_value": value.fill_value,
        }

    def node(self, value: Any, children: dict[Any, Tree]) -> Tree:
        return Tagged("numpy.masked", children)

    def rebuilt(self, value: Any, items: dict[Any, Any]) -> Any:
        return np.ma.MaskedArray(**items)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _get_bits(bits: Any) -> tuple[str, Any]:
    # The seed sequence decides what `spawn` gives next.
    seeds = bits.seed_seq.state if isinstance(bits.seed_seq, np.random.SeedSequence) else None
    return type(bits).__name__, {"state": _plain(bits.state), "seeds": _plain(seeds)}


def _put_bits(bits: Any, info: Any) -> Any:
    bits.__setstate__((info["state"], info["seeds"] and np.random.SeedSequence(**info["seeds"])))
    return bits


def _new_bits(name: str) -> Any:
    return getattr(np.random, _BIT_GENERATORS[_BIT_GENERATORS.index(name)])(0)


def _get_legacy(generator: Any) -> tuple[str, Any]:
    state = generator.get_state(legacy=False)
    return state["bit_generator"], _plain(state)


def _legacy(name: str, state: Any) -> Any:
    generator = np.random.RandomState(_new_bits(name))
    generator.set_state(state)
    return generator


ARRAYS = _Arrays()
BUILDERS: dict[str, Callable[[Any, Any], Any]] = {
    "numpy.masked": lambda parts, _: np.ma.MaskedArray(parts["data"], parts["mask"], fill_value=parts["fill_value"]),
    "numpy.Generator": lambda name, info: np.random.Generator(_put_bits(_new_bits(name), info)),
    "numpy.BitGenerator": lambda name, info: _put_bits(_new_bits(name), info),
    "numpy.RandomState": _legacy,
}


def adapter(cls: type) -> Adapter | None:
    if issubclass(cls, np.ndarray):
        return _Masked() if hasattr(cls, "fill_value") else ARRAYS
    if issubclass(cls, np.generic | np.dtype):
        return Scalar()
    if not cls.__module__.startswith("numpy.random"):  # which is slow to import
        return None
    if cls is np.random.Generator:
        return Generator(
            "numpy.Generator",
            lambda g: _get_bits(g.bit_generator),
            lambda g, info: _put_bits(g.bit_generator, info),
        )
    if cls is np.random.RandomState:
        return Generator("numpy.RandomState", _get_legacy, np.random.RandomState.set_state)
    return Generator("numpy.BitGenerator", _get_bits, _put_bits) if cls.__name__ in _BIT_GENERATORS else None


def random_state() -> Any:
    return _plain(np.random.get_state(legacy=False))


def set_random_state(state: Any) -> None:
    np.random.set_state(state)
