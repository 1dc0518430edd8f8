"""The JSON of a model: `model.json`, or the bare list of weight groups that goes with a binary topology."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from ...errors import UnknownFormatError, parsing
from ..source import Source

MODEL = "model.json"
BARE = "weights_manifest.json"
BINARY_TOPOLOGY = "tensorflowjs_model.pb"

TOPOLOGY = "modelTopology"
WEIGHTS = "weightsManifest"
#: The metadata that keeps the `group` of weights, by which TF.js tells an optimizer's from the model's.
GROUPS = "weightGroups"
#: What TF.js knows in a model.json.
KEYS = (TOPOLOGY, WEIGHTS, "generatedBy", "convertedBy", "trainingConfig", "userDefinedMetadata", "format", "signature")

DTYPES = ("float32", "int32", "bool", "complex64")


class Quantization(msgspec.Struct, omit_defaults=True, gc=False):
    dtype: str
    min: float | None = None
    scale: float | None = None
    original_dtype: str | None = None


class Weight(msgspec.Struct, omit_defaults=True, gc=False):
    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    group: str | None = None


class Rest(msgspec.Struct):
    """What a bare list has no other place for. TF.js passes over it."""

    topology: str
    metadata: dict[str, Any]


class Group(msgspec.Struct, omit_defaults=True):
    paths: list[str]
    weights: list[Weight]
    rest: Rest | None = msgspec.field(default=None, name="tensorkeep")


class Manifest(NamedTuple):
    groups: list[Group]
    metadata: dict[str, Any]
    #: The file of the binary topology, if the manifest names it.
    topology: str | None
    is_bare: bool


def parse(source: Source) -> Manifest:
    text = source.side_file()
    with parsing(source, "the JSON", msgspec.DecodeError):
        if text.lstrip().startswith(b"["):
            groups = msgspec.json.decode(text, type=list[Group])
            rest = groups[0].rest if groups else None
            return Manifest(groups, rest.metadata if rest else {}, rest.topology if rest else None, True)
        fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if fields and fields.keys().isdisjoint(KEYS):
            raise UnknownFormatError(
                f"{source} is not a TF.js model: it has neither {TOPOLOGY!r} nor {WEIGHTS!r}. "
                "Check that it is the right file."
            )
        groups = msgspec.json.decode(fields.pop(WEIGHTS, b"null"), type=list[Group] | None) or []
        return Manifest(groups, {key: msgspec.json.decode(raw) for key, raw in fields.items()}, None, False)
