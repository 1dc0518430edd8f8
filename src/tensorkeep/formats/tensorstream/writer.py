"""Writing a step: its file first, then the model.meta that names it, and the graph last."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from ... import dtypes, transfer
from ...checkpoint import Checkpoint
from ...errors import UnsupportedError
from ...stores import Place, Writer
from ...tensor import CHUNK, Tensor, raw_bytes
from ...transfer import progress
from .. import attempt, fitting
from ..occupied import refuse_other_format
from . import document, layout, packing
from .document import quoted

# YAML allows a longer key only after a question mark.
_LONGEST_KEY = 128


def write(
    checkpoint: Checkpoint,
    place: Place,
    *,
    step: int | None = None,
    graph: bool = True,
    single_file: bool = False,
    compress: bool = False,
) -> dict[str, Any]:
    tensors = fitting.tensors_of(checkpoint, place, "TensorStream", list(layout.NAMES))
    metadata = dict(checkpoint.metadata)
    if step is not None:
        metadata.pop(layout.STEP_KEY, None)
        step = layout.checked_step(step)
        place = place.parent / f"{place.name}-{step}" if single_file else place
    elif isinstance(metadata.get(layout.STEP_KEY), int | np.integer):
        step = int(metadata.pop(layout.STEP_KEY))
    text = metadata.get(layout.GRAPH_KEY)
    # Another format's metadata may use this key for something else.
    if isinstance(text, str) and (":op" in text or text.startswith("---")) and not (graph and single_file):
        del metadata[layout.GRAPH_KEY]
        text = text if graph else None
    else:
        text = None
    if text:
        _check_graph(text, tensors, place)
    header = _header(place, len(tensors), step, text, metadata)
    strings = {name: _list(place, name, tensor) for name, tensor in tensors.items() if fitting.is_text(tensor.dtype)}
    # Deflating takes ten times as long as all the rest, and saves about 7% of trained weights.
    level = zlib.Z_DEFAULT_COMPRESSION if compress else zlib.Z_NO_COMPRESSION
    fitting.warn_of_losses(checkpoint, place, "TensorStream", kept=None)

    if single_file:
        _write_variables(attempt.single_file(place), header, tensors, strings, level)
        return {"step": step, "file": str(place)}
    refuse_other_format(place, "tensorstream")
    file = place / layout.file_for(step)
    with attempt.attempt(place / layout.META, lambda _: ()) as current, ExitStack() as last:
        if text:  # until the commit, the old step's dtypes may rest on the old graph
            last.enter_context((place / layout.GRAPH).replace()).write_at(0, memoryview(text.encode()))
        _write_variables(file.replace(), header, tensors, strings, level)
        current.commit(json.dumps({"gs": step}, separators=(",", ":")).encode())
    return {"step": step, "file": str(file)}


def _check_graph(text: str, tensors: Mapping[str, Tensor], place: Place) -> None:
    """TensorStream takes the graph's word for a dtype, and would reinterpret the bits."""
    for name, declared in document.declared_dtypes(text, f"The graph in the metadata for {place}").items():
        if name in tensors and layout.STORED.get(declared) is not layout.STORED[actual := _dtype_name(tensors[name])]:
            raise UnsupportedError(
                f"{place}: {name!r} is {actual}, but the graph in the metadata declares it as {declared!r}. "
                "Cast it back, or leave the graph out with graph=False."
            )


def _dtype_name(tensor: Tensor) -> str:
    return layout.NAMES.get(dtypes.name(tensor.dtype), "string")


def _header(place: Place, count: int, step: int | None, graph: str | None, metadata: Mapping[str, Any]) -> bytes:
    lines = [b"---", b"tensorkeep:", b"  count: %d" % count]
    if graph:
        lines.append(b"  graph: " + quoted(layout.fingerprint(graph)))
    if metadata:
        entries = (fitting.metadata_json({key: value}, place, key)[1:-1] for key, value in metadata.items())
        lines.append(b"  metadata: " + quoted(b"{%b}" % b",".join(entries)))
    lines.append(b"global_step:" if step is None else b"global_step: %d" % step)
    return b"\n".join([*lines, b"variables:\n" if count else b"variables: {}\n"])


def _list(place: Place, name: str, tensor: Tensor) -> bytes:
    return b"--- [%b]\n" % b",\n".join(map(quoted, fitting.byte_strings(tensor.read(), place, name)))


def _write_variables(
    writer: Writer, header: bytes, tensors: Mapping[str, Tensor], strings: Mapping[str, bytes], level: int
) -> None:
    with transfer.Stream(writer) as out:
        out.write(header)
        for name, tensor in tensors.items():
            key = b"!!str " * (name == "<<") + quoted(name)  # Ruby takes even a quoted << for a merge
            key = b"? %b\n  " % key if len(key) > _LONGEST_KEY else key
            details = f"shape: {list(tensor.shape)}\n    dtype: {_dtype_name(tensor)}"
            out.write(b"  %b:\n    %b\n    data: " % (key, details.encode()))
            text = strings.get(name)
            chunks, nbytes = ([memoryview(text)], len(text)) if text else (_chunks(tensor), tensor.nbytes)
            for piece in packing.pack(chunks, nbytes, level):
                out.write(piece)
            out.write(b"\n")


def _chunks(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.dtype.kind == "b":  # TensorStream takes only 1 for true
        chunks = (raw_bytes(chunk.view(np.uint8) != 0) for chunk in tensor.chunks())
    else:  # copies, so that the checksum agrees with the bytes even if the tensor changes
        chunks = (raw_bytes(chunk) for chunk in tensor.chunks(CHUNK // tensor.dtype.itemsize))
    for chunk in chunks:
        yield chunk
        progress.advance(len(chunk))
