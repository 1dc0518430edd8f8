"""safetensors, as one file or as Hugging Face shards. Ours carry their tree and checksums as metadata."""

from __future__ import annotations

from ...checkpoint import Checkpoint
from ...stores import Place
from ...tree.codec import is_text
from ..attempt import single_file
from ..fitting import parse_size
from ..occupied import refuse_other_format
from ..source import Source
from . import layout, record, shards
from .single import read_file

SINGLE_FILE = True
_EXTENSION = ".safetensors"
_INDEX = _EXTENSION + shards.SUFFIX


def _index_of(place: Place) -> Place:
    return place.parent / (place.name + shards.SUFFIX)


def recognise(source: Source) -> bool:
    if source.info is None:
        return source.place.name.endswith(_EXTENSION) and _index_of(source.place).info() is not None
    if source.head[8:9] == b"{" and int.from_bytes(source.head[:8], "little") <= layout.MAX_HEADER:
        return True
    is_index = b'"weight_map"' in source.head and _EXTENSION.encode() + b'"' in source.head
    return is_index or (source.is_file and source.place.name.endswith(_INDEX))


def read(source: Source) -> Checkpoint:
    if source.info is None:
        return shards.read(source.at(_index_of(source.place)))
    if source.place.name.endswith(".json") or (b'"weight_map"' in source.head and source.head[7]):
        return shards.read(source)
    tensors, metadata, _ = read_file(source.file)
    if record.KEY in metadata:
        return record.decode(metadata[record.KEY], tensors, source)
    return Checkpoint(tensors, metadata)


def write(checkpoint: Checkpoint, place: Place, *, max_shard_size: int | str | None = None) -> None:
    # Other readers know nothing of ties, so every name is written.
    tensors = layout.as_bytes(checkpoint.tensors)
    metadata = {
        key: value
        for key, value in checkpoint.metadata.items()
        if type(key) is type(value) is str and is_text(key + value) and not key.startswith("tensorkeep.")
    }
    if any(tensor.origin.framework == "torch" for tensor in tensors.values()):
        metadata.setdefault("format", "pt")  # transformers refuses metadata without it
    text = record.encode(checkpoint)

    if place.name.endswith(_INDEX):
        place, max_shard_size = place.parent / place.name.removesuffix(shards.SUFFIX), max_shard_size or "5GB"
    elif max_shard_size is not None and not place.name.endswith(_EXTENSION):
        refuse_other_format(place, "safetensors")
        place = place / f"model{_EXTENSION}"
    index = _index_of(place)
    if max_shard_size is not None:
        shards.write(index, tensors, metadata, text, parse_size(max_shard_size))
        place.remove()  # every reader would prefer the single file that these shards replace
        place.parent.sync()
        return
    file = layout.Layout(tensors, {**metadata, record.KEY: text}, place)
    file.write(single_file(place, file.size))
    if index.info() is not None and record.KEY.encode() in index.read():  # we wrote shards to this path before
        for name in (index.name, *(shards.files_of(index) - {place.name})):
            Source(index).member(name).remove()
