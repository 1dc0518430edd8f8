"""Which nodes of a graph save and restore its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..errors import UsageError
from ..formats.containers.protobuf import Schema

_PROTOS = Schema(
    "tf",
    CheckpointOp="""1 saver_def SaverDef, 2 before_restore_op string, 3 after_restore_op string,
        4 before_save_op string, 5 after_save_op string""",
    SaverDef="1 filename_tensor_name string, 2 save_tensor_name string, 3 restore_op_name string",
)


@dataclass(frozen=True)
class SaverDef:
    """The tensor that is fed a file's name, and the nodes that write and read that file."""

    filename_tensor_name: str = ""
    save_tensor_name: str = ""
    restore_op_name: str = ""


@dataclass(frozen=True, kw_only=True)
class CheckpointOp:
    """A saver, and the nodes to run before and after it. Every part may be left out.

    `saver_def` may also be TensorFlow's own (`saver.as_saver_def()`), or a dict of its fields.

    >>> CheckpointOp(saver_def=saver.as_saver_def(), after_restore_op="accumulate")
    """

    saver_def: SaverDef | None = None
    before_restore_op: str = ""
    after_restore_op: str = ""
    before_save_op: str = ""
    after_save_op: str = ""

    def __post_init__(self) -> None:
        given: Any = self.saver_def
        try:
            if isinstance(given, Mapping):
                object.__setattr__(self, "saver_def", SaverDef(**given))
            elif given is not None:
                object.__setattr__(self, "saver_def", SaverDef(*(getattr(given, f.name) for f in fields(SaverDef))))
        except (AttributeError, TypeError) as error:
            raise UsageError(f"saver_def is not a SaverDef ({error}). Pass `saver.as_saver_def()`.") from None

    @classmethod
    def parse(cls, data: bytes) -> CheckpointOp:
        """From a serialized `CheckpointOp` message of a federated plan."""
        message = _PROTOS.parse("CheckpointOp", data, "<bytes>")
        return cls(**{field.name: value for field, value in message.ListFields()})
