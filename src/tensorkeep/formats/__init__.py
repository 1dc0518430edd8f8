"""The formats, each a module that maps bytes to lazy tensors and knows no framework.

A format's module is imported only when it is needed, and defines:

- `recognise(source) -> bool`, which decides from content, cheaply and without optional libraries;
- `read(source, **options) -> Checkpoint`;
- if it can be written, `write(checkpoint, place, **options) -> dict | None`, which returns details for
  `SaveInfo`, and `SINGLE_FILE = True` if the result can be one file;
- optionally `claim(checkpoint, others) -> bool`, asked of the last of several paths: whether the others are
  parts of it, as a TF.js topology is, rather than checkpoints to merge with it.

Other packages add such a module through an entry point: see `plugin` and docs/extending.md.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from ..checkpoint import Checkpoint
from ..errors import CheckpointWarning, UnsupportedError, UsageError, some
from ..stores import Place


class Format(NamedTuple):
    name: str
    module_name: str
    #: The endings that choose it for writing, and that make it the first guess for reading.
    extensions: tuple[str, ...] = ()

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name, __name__)


# Those with a magic number come before those that are recognised by their structure.
BUILT_IN = (
    Format("native", ".native"),
    Format("safetensors", ".safetensors", (".safetensors", ".safetensors.index.json")),
    Format("numpy", ".numpy", (".npz", ".npy")),
    Format("torch", ".torch", (".pt", ".pth", ".bin", ".bin.index.json", ".ckpt", ".pth.tar")),
    Format("gguf", ".gguf", (".gguf",)),
    Format("keras", ".keras", (".keras", ".h5", ".hdf5", ".weights.json")),
    Format("dcp", ".dcp", (".distcp",)),
    Format("orbax", ".orbax"),
    Format("fcp-v1", ".tensorflow.fcp", (".fcp",)),
    Format("tf-v2", ".tensorflow.v2", (".index", ".ckpt")),
    Format("tf-v1", ".tensorflow.v1", (".ckp", ".ckpt")),
    Format("tfjs", ".tfjs", ("model.json",)),
    Format("tensorstream", ".tensorstream", (".ckpt",)),
    Format("flax", ".flax", (".msgpack",)),
    Format("onnx", ".onnx", (".onnx",)),
    Format("tf-graph", ".tensorflow.graph", (".pb",)),
    Format("caffe2", ".caffe2", (".minidb", ".lmdb", ".leveldb", ".pb")),
)


@functools.cache
def plugins() -> tuple[Format, ...]:
    """The formats of other packages: entry points in the group `tensorkeep.formats` that name a module."""
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    found = {format.name: format for format in BUILT_IN}
    for point in entry_points(group="tensorkeep.formats"):
        try:
            if point.name in found:
                raise ValueError("another format has that name")
            module = point.load()
            if not (inspect.ismodule(module) and hasattr(module, "recognise") and hasattr(module, "read")):
                raise TypeError("it must name a module that defines `recognise` and `read`")
            endings = getattr(module, "EXTENSIONS", ())
            endings = [endings] if isinstance(endings, str) else endings
            found[point.name] = Format(point.name, module.__name__, tuple(ending.lower() for ending in endings))
        except Exception as error:  # one broken package must not keep every other format from opening
            warnings.warn(
                f"The format {point.name!r} ({point.value}) is left out: {type(error).__name__}: {error}. "
                "Upgrade or uninstall its package.",
                CheckpointWarning,
                stacklevel=2,
            )
    return tuple(found.values())[len(BUILT_IN) :]


def named(name: str) -> Format:
    for formats in (lambda: BUILT_IN, plugins):
        for format in formats():
            if format.name == name:
                return format
    names = ", ".join(format.name for format in (*BUILT_IN, *plugins()))
    raise UsageError(f"There is no format named {name!r}. Choose from: {names}.")


def by_extension(name: str, among: Iterable[Format] | None = None) -> list[Format]:
    """The formats that use the name's ending. Plug-ins are looked up only if no built-in format does."""
    found = [format for format in (BUILT_IN if among is None else among) if name.lower().endswith(format.extensions)]
    return by_extension(name, plugins()) if among is None and not found and "." in name else found


def for_writing(place: Place, name: str | None, options: Mapping[str, Any]) -> Format:
    """The format to write, once it is known to be writable and to take these options."""
    candidates = [named(name)] if name else by_extension(place.name) or [BUILT_IN[0]]
    if len(candidates) > 1:
        raise UsageError(
            f"{place}: several formats use this extension ({some(format.name for format in candidates)}). "
            "Say which with format= (--to on the command line); format='native' is tensorkeep's own."
        )
    format = candidates[0]
    if not hasattr(format.module, "write"):
        raise UnsupportedError(
            f"{place}: the {format.name} format can be read but not written. "
            "Choose another, such as .safetensors, or a name with no extension for the native format."
        )
    check_options(format.module.write, 2, options, f"{place}: writing {format.name}")
    return format


def check_options(function: Callable[..., Any], positional: int, options: Mapping[str, Any], doing: str) -> None:
    if options:
        known = list(inspect.signature(function).parameters)[positional:]
        if unknown := [option for option in options if option not in known]:
            own = f"Its own options are {some(known, 10)}." if known else "It has no options of its own."
            raise UsageError(f"{doing} takes no option {some(unknown)}. {own}")


def write(format: Format, checkpoint: Checkpoint, place: Place, options: Mapping[str, Any]) -> dict[str, Any]:
    return format.module.write(checkpoint, place, **options) or {}
