"""A save in which every rank writes its own data files, and rank 0 commits once all of them are durable."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ..api.background import Snapshot
from ..api.saving import Destination, SaveInfo
from ..checkpoint import Checkpoint
from ..errors import UnsupportedError, UsageError
from ..formats.attempt import Attempt
from ..formats.native import manifest, planes, writer
from ..frameworks import Capture
from ..lazy import Sharded
from ..stores import Place
from ..tensor import Tensor
from ..transfer import background
from ..transfer.buffers import collector_paused
from ..tree import tensors
from . import offers
from .engines import team_of
from .planning import Division
from .team import Call, Team


def _team(group: Any, timeout: float | None, found: Mapping[Any, Tensor]) -> Team | None:
    """Who takes part in a call that has these tensors."""
    sharded = next((name for name, tensor in found.items() if type(tensor) is Sharded), None)
    team = team_of(sharded is not None if group is None else group, timeout)
    if team is None and sharded is not None:
        raise UsageError(
            f"Cannot save {sharded!r} from one rank: parts of it lie in other processes. "
            "Leave out group=, and make the call on every rank."
        )
    return team


def check_format(destination: Destination) -> None:
    if destination.format.name != "native":
        raise UnsupportedError(
            f"{destination.place}: several ranks can save only in the native format, not as {destination.format.name}. "
            "Choose a path without an extension, and then `convert` the result."
        )
    if destination.options.get("compress"):
        planes.library()


def wait_for_background() -> None:
    """Collective calls must be made in the same order everywhere, and those in the background came first."""
    background.make_room(background.QUEUE_BYTES + 1)


def excuse(team: Team, place: Place, error: Exception) -> None:
    """Tell the other ranks that this one cannot take part in a save, or they would wait for it."""

    def refuse() -> None:
        raise error

    def tell(take_turn: Callable[[], None]) -> None:
        take_turn()
        with suppress(Exception), team.call(_saving(place)) as call:
            call.agree(refuse)

    background.submit("", 0, tell)


def _saving(place: Place) -> str:
    return f"save {place.key}"


def _prepare(
    destination: Destination, state: Any, metadata: Any, group: Any, timeout: float | None
) -> tuple[Team | None, Checkpoint]:
    walk = Capture()
    try:
        with collector_paused():
            checkpoint = destination.checkpoint(state, metadata, walk)
    except Exception as error:
        if team := team_of(Sharded in map(type, walk.tensors.values()) if group is None else group, timeout):
            excuse(team, destination.place, error)
        raise
    team = _team(group, timeout, checkpoint.distinct)
    if team:
        check_format(destination)
    return team, checkpoint


def save(destination: Destination, state: Any, metadata: Any, group: Any, timeout: float | None) -> SaveInfo:
    """`save`, in a process that may have to make it together with others."""
    team, checkpoint = _prepare(destination, state, metadata, group, timeout)
    if team is None:
        destination.settle()
        with collector_paused():
            return destination.write(checkpoint)
    wait_for_background()

    def settled() -> Checkpoint:
        destination.settle()
        return checkpoint

    with collector_paused():
        return write(team, destination, settled)


def save_async(
    destination: Destination, state: Any, metadata: Any, group: Any, timeout: float | None
) -> Future[SaveInfo]:
    team, checkpoint = _prepare(destination, state, metadata, group, timeout)
    if team is None:
        return Snapshot(destination.place, checkpoint).write_later(destination.write)
    try:
        snapshot = Snapshot(destination.place, checkpoint)
    except Exception as error:
        excuse(team, destination.place, error)
        raise
    return snapshot.write_later(lambda copy: write(team, destination, lambda: copy))


#: Takes every rank's extras, and a function that saves with the checkpoint's own. Returns what that does.
Around = Callable[[list[Any], Callable[[Any], dict[str, Any]]], dict[str, Any]]


def write(
    team: Team,
    destination: Destination,
    checkpoint: Callable[[], Checkpoint],
    earlier: Sequence[Place] = (),
    around: Around = lambda extras, commit: commit(extras[0]),
) -> SaveInfo:
    """Write this rank's share. `around` lets rank 0 do more before the others hear that all is done."""
    started = time.perf_counter()
    with team.call(_saving(destination.place)) as call:
        share = _Share(call, destination, earlier)
        offered = call.gather(lambda: share.offer(checkpoint()))
        if call.leads:
            division = Division(offered)
            totals = [around(division.extras, lambda extras: share.lead(division, extras))] * team.size
        else:
            totals = share.follow()
        details = dict(call.scatter(totals))
    return destination.summary(details.pop("tensors"), details.pop("nbytes"), started, details)


class _Share:
    """One rank's part in a save."""

    def __init__(self, call: Call, destination: Destination, earlier: Sequence[Place]) -> None:
        self.call, self.place, self.earlier = call, destination.place, earlier
        self.compress = bool(destination.options.get("compress"))
        self.blocks: list[tuple[str, Tensor]] = []

    def offer(self, checkpoint: Checkpoint) -> bytes:
        blocks = offers.blocks_of(checkpoint)
        self.blocks = list(blocks.items())
        return offers.offer(checkpoint, blocks.values(), self.call.team.rank, self.call.team.size)

    def _write(self, current: Attempt, numbers: list[int]) -> bytes:
        mine = dict(self.blocks[number] for number in sorted(numbers))
        files = writer.write_tensors(current, mine, self.compress, self.earlier, f"-{self.call.team.rank:05}")
        places = {
            name: (number, offset, mine[name].nbytes, block)
            for number, file in enumerate(files)
            for name, (offset, block) in file.places.items()
        }
        return offers.Report([file.record for file in files], [places[self.blocks[n][0]] for n in numbers]).encode()

    def follow(self) -> list[Any]:
        task: Any = self.call.scatter(())
        current = Attempt(self.place / manifest.NAME, lambda _: ())
        current.id = task[0]

        def work() -> bytes:
            self.place.make_folder()  # a network file system may not have shown this machine the new one yet
            report = self._write(current, task[1])
            self.place.sync()
            return report

        return self.call.gather(work)

    def lead(self, division: Division, extras: Any) -> dict[str, Any]:
        with writer.begin(self.place) as current:
            _, numbers = self.call.scatter([(current.id, task.blocks) for task in division.tasks])
            try:
                described = division.finish(self.call.gather(lambda: self._write(current, numbers)), extras)
            except Exception:
                with suppress(OSError):
                    current.adopt(name for name in self.place.names() if current.id in name)
                raise
            names = [file.name for file in described.files]
            current.adopt(names)
            if self.place.local_path and (unseen := set(names).difference(self.place.names())):
                raise UsageError(
                    f"{self.place}: rank 0 cannot see {min(unseen)!r}, which another rank wrote. "
                    "Save to a file system that all ranks share, or to an object store."
                )
            current.commit(manifest.encode(described, self.place))
        stored = sum(file.size for file in described.files)
        return {"tensors": len(tensors(division.tree)), "nbytes": division.nbytes, "stored_bytes": stored}
