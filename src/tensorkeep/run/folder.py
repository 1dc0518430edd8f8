"""A run's folder: what its steps are called, what is recorded beside them, and how they are removed."""

from __future__ import annotations

import datetime
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from ..checkpoint import Checkpoint
from ..errors import DamagedCheckpointError, NotFoundError, StorageError, UsageError, damaged, parsing
from ..formats import native
from ..formats.native import manifest
from ..formats.source import Source
from ..stores import Place
from ..tree import codec

T = TypeVar("T")

DEFAULT_NAME = "step-%08d"
#: Present only in a run whose steps have another name or format.
SETTINGS = "tensorkeep-run.json"
SET_ASIDE = "set-aside"
_SIDECAR = ".run.json"
_INDEX = ".index.json"
_NUMBER = r"%0?\d*l{0,2}[diu]"


class _Settings(msgspec.Struct):
    name: str = DEFAULT_NAME
    format: str = "native"


class _Sidecar(msgspec.Struct):
    """For formats that have no room for a run's record."""

    record: Any
    checksum: str
    #: The step's files, once they are all written.
    files: list[str] | None = None


def _read_json(place: Place, schema: type[T]) -> T:
    with Source(place) as source:
        return source.json(schema)  # type: ignore[no-any-return]


def _checksum(record: Any) -> str:
    return xxh3_64_hexdigest(msgspec.json.encode(record))


class Folder:
    def __init__(self, place: Place, name: str = DEFAULT_NAME, format: str = "native") -> None:
        self.place, self.name, self.format = place, name, format
        parts = [part.replace("\0", "%") for part in re.split(_NUMBER, name.replace("%%", "\0"))]
        if len(parts) != 2 or re.search(r"[/\\]|%", re.sub(f"%%|{_NUMBER}", "", name)):
            raise UsageError(f"name={name!r} must be a file name with one place for the step, such as 'c_%05d'.")
        if format == "tfjs" and name.lower().endswith(".json"):  # its weights would lie among the other steps'
            raise UsageError(f"name={name!r} names a file, and a TF.js step is a folder. Use one such as 'model-%05d'.")
        # A step of several files shows by its index, and one that was never finished by its sidecar.
        endings = "" if format == "native" else "|".join(map(re.escape, (".index", _INDEX, _SIDECAR)))
        self._pattern = re.compile(rf"{re.escape(parts[0])} *(\d+){re.escape(parts[1])}({endings})?")
        self._template = re.sub(r"(%0?\d*)l{1,2}([diu])", r"\1\2", name)

    @classmethod
    def find(cls, place: Place) -> Folder | None:
        """The run at a place, if there is one."""
        names = place.names()
        if SETTINGS in names:
            settings = _read_json(place / SETTINGS, _Settings)
            return cls(place, settings.name, settings.format)
        folder = cls(place)
        is_run = manifest.NAME not in names and any(map(folder._pattern.fullmatch, names))
        return folder if is_run else None

    def create(self) -> None:
        """Record a name or format that readers could not guess."""
        settings = _Settings(self.name, self.format)
        if settings != _Settings() and (self.place / SETTINGS).info() is None:
            (self.place / SETTINGS).write(msgspec.json.encode(settings))

    def step(self, number: int) -> Place:
        return self.place / (self._template % number)

    def numbers(self) -> list[int]:
        """Ascending, and with those of saves that never finished."""
        found = (self._pattern.fullmatch(name) for name in self.place.names())
        return sorted({int(m[1]) for m in found if m and m[0].removesuffix(m[2] or "") == self._template % int(m[1])})

    def is_committed(self, number: int) -> bool:
        step = self.step(number)
        if self.format == "native":
            return (step / manifest.NAME).info() is not None
        with suppress(NotFoundError, ValueError):
            if _read_json(self._sidecar(number), _Sidecar).files is None:
                return False
        return self._has_head(number)

    def is_stranded(self, number: int) -> bool:
        """Whether a step that is not committed has data, and no sign that a save was at work on it."""
        step = self.step(number)
        names = step.names() if self.format == "native" and step.local_path else ()
        return any(map(native.is_data_file, names)) and not (step / manifest.NAME).has_lock_file

    def newest_first(self) -> Iterator[int]:
        return filter(self.is_committed, reversed(self.numbers()))

    def _sidecar(self, number: int) -> Place:
        return self.place / (self.step(number).name + _SIDECAR)

    def _layout(self, number: int) -> tuple[list[str], str | None]:
        """The names that a step may be opened by, and a pattern for the shards that lie beside them."""
        name = self.step(number).name
        if self.format == "tf-v2":
            prefix = name.removesuffix(".index")
            return [prefix + ".index"], re.escape(prefix) + r"\.data-\d+-of-\d+"
        if self.format == "safetensors" and (file := name.removesuffix(_INDEX)).endswith(".safetensors"):
            stem = re.escape(file.removesuffix(".safetensors"))
            return [file, file + _INDEX], stem + r"(-[0-9a-f]{20})?-\d+-of-\d+\.safetensors"
        return [name], None

    def _has_head(self, number: int) -> bool:
        return any((self.place / name).info() for name in self._layout(number)[0])

    def _members(self, number: int) -> list[str]:
        heads, shards = self._layout(number)
        beside = [name for name in self.place.names() if re.fullmatch(shards, name)] if shards else []
        return [name for name in heads if (self.place / name).info()] + beside

    def files(self, number: int) -> list[str]:
        """The step's files, as paths within the run."""
        return [path for member in self._members(number) for path in _below(self.place, member)]

    def record(self, number: int) -> dict[str, Any]:
        """What the run noted at a step: its date, metrics and random states."""
        if self.format == "native":
            head = self.step(number) / manifest.NAME
            with parsing(head, "the run's record"):
                return dict(codec.decode(manifest.summary(head).extras).get("run", {}))
        try:
            sidecar = _read_json(self._sidecar(number), _Sidecar)
        except NotFoundError:  # another program wrote the step
            return {}
        if sidecar.checksum != _checksum(sidecar.record):
            raise damaged(self._sidecar(number), "it fails its checksum")
        return dict(codec.decode(sidecar.record))

    def write(self, number: int, checkpoint: Checkpoint, record: Any, save: Callable[[Checkpoint], T]) -> T:
        """Commit a step together with its record."""
        checkpoint.extras = {**checkpoint.extras, "run": record}  # a copy of the step keeps it, if the format can
        if self.format == "native":
            return save(checkpoint)
        sidecar = _Sidecar(encoded := codec.encode(record), _checksum(encoded))
        self._sidecar(number).write(msgspec.json.encode(sidecar))  # says that the step is not whole yet
        result = save(checkpoint)
        if not self._has_head(number):
            raise UsageError(
                f"{self.step(number)}: with these options the {self.format} writer chose another name, so the run "
                "could not find the step again. Leave out the options that name files, such as step=."
            )
        sidecar.files = self.files(number)
        self._sidecar(number).write(msgspec.json.encode(sidecar))
        return result

    def remove(self, number: int) -> None:
        """Remove what tensorkeep wrote for a step. It stops being a step first."""
        if self.format == "native":
            native.remove(self.step(number))
            return
        try:
            sidecar = _read_json(self._sidecar(number), _Sidecar)
        except NotFoundError:
            return
        self._sidecar(number).write(msgspec.json.encode(msgspec.structs.replace(sidecar, files=None)))
        for path in self.files(number):
            if sidecar.files is None or path in sidecar.files:
                (file := Source(self.place).member(path)).remove()
                if file.parent != self.place:
                    file.parent.remove()
        self._sidecar(number).remove()

    def sweep(self, number: int) -> None:
        """Remove what a save or a removal that died has left."""
        with suppress(StorageError, DamagedCheckpointError):
            self.remove(number)

    def set_aside(self, number: int, why: str) -> Place:
        stamp = datetime.datetime.now(datetime.UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        target = self.place / SET_ASIDE / f"{why}-{stamp}"
        target.make_folder()
        sidecar = self._sidecar(number)
        for name in (*self._members(number), *([sidecar.name] if sidecar.info() else [])):
            (self.place / name).move(target / name)
        return target / self.step(number).name


def _below(folder: Place, path: str) -> list[str]:
    names = (folder / path).names()
    return [found for name in names for found in _below(folder, f"{path}/{name}")] if names else [path]
