"""Which of a model folder's files could be its checkpoint, going by their names."""

from __future__ import annotations

import re
from contextlib import suppress

from ..errors import CheckpointError
from . import BUILT_IN, by_extension, downloads, plugins
from .source import Source

_INDEXES = (".index.json", ".weights.json")
_SHARD = re.compile(r"[-_](\d+)-of-\d+\.\w+$|_\d{5}\.weights\.h5$|^data-\w+-\d+.*\.safetensors$|\.distcp$")
# What trainers and tokenizers leave beside the weights.
_AUXILIARY = re.compile(
    r"(training_args|trainer_state|optimizer|scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint"
    r"|tokenizer|vocab|spiece|sentencepiece|fingerprint|keras_metadata)(_\d+)?\."
)
# Hugging Face's names for the same weights in each framework.
_STANDARD_STEMS = frozenset({"model", "pytorch_model", "tf_model", "flax_model"})
_TEXT = (".json", ".txt", ".md", ".py", ".yaml", ".yml", ".jinja", ".log", ".csv", ".html")
_MOST_TRIED = 64
_STAND_ALONE = (".safetensors", ".gguf", ".pt", ".pth", ".keras", ".h5", ".npz", ".msgpack", ".onnx")


def is_shard(name: str) -> bool:
    """Whether the file is reached through an index. GGUF has none: its first part stands for the rest."""
    found = _SHARD.search(name)
    return found is not None and not (name.endswith(".gguf") and int(found[1]) == 1)


def same_weights(a: str, b: str) -> bool:
    stems = {a.partition(".")[0], b.partition(".")[0]}
    return len(stems) == 1 or stems <= _STANDARD_STEMS


def holds_only_files_that_stand_alone(source: Source) -> bool:
    """Whether it is an ordinary model folder, so that no format made of folders need be imported and asked."""
    names = [name for name in source.names if not (name[0] == "." or name.endswith(_TEXT) or _AUXILIARY.match(name))]
    return bool(names) and all(name.endswith(_STAND_ALONE) or name.startswith("pytorch_model") for name in names)


def named_as_checkpoints(source: Source) -> list[str]:
    """The files with a checkpoint's extension, without shards and a trainer's extras."""
    visible = [name for name in source.names if not name.startswith(".")]
    names = [name for name in visible if by_extension(name, BUILT_IN)]
    names = names or [name for name in visible if by_extension(name, plugins())]
    names = [name for name in names if not (is_shard(name) or _AUXILIARY.match(name))]
    for index in [name for name in names if name.endswith(_INDEXES)] if len(names) > 1 else ():
        shards = _files_of(source.at(source.place / index))
        names = [name for name in names if name not in shards]
    # As in transformers, a single file goes before an index of the same name.
    return [name for name in names if not (name.endswith(".index.json") and name[: -len(".index.json")] in names)]


def otherwise_named(source: Source) -> list[str]:
    """The entries worth trying by their content when no name stands out."""
    names = [
        name
        for name in source.names
        if not (name.startswith(".") or name.endswith(_TEXT + downloads.UNFINISHED))
        and not (is_shard(name) or _AUXILIARY.match(name))
    ]
    return names[:_MOST_TRIED]


def pending(source: Source) -> list[str]:
    """The folder's unfinished downloads."""
    names = [name for name in source.names if name.lower().endswith(downloads.UNFINISHED)]
    if ".cache" in source.names:  # where `hf download --local-dir` keeps them
        cache = source.place / ".cache" / "huggingface" / "download"
        names += [name for name in cache.names() if name.endswith(".incomplete")]
    return names


def _files_of(index: Source) -> set[str]:
    with suppress(CheckpointError, LookupError, TypeError, AttributeError):  # its reader will say what is wrong
        values = index.json()["weight_map"].values()
        return {name for value in values for name in (value if isinstance(value, list) else [value])}
    return set()
