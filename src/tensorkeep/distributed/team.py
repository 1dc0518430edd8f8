"""Collective calls over a key-value store, which end in a result or in an error on every rank.

Rank 0 opens a call by posting a fresh token, and each other rank answers with the name of a fresh mailbox. So
nothing depends on counters that ranks must keep in step, and nothing left by an earlier call or by an earlier life
of the job is mistaken for a message. A call is a series of rounds: a message up from each rank, then one down.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import msgspec

from .. import errors
from ..errors import CheckpointError, MissingRankError, StorageError, UsageError, some

T = TypeVar("T")

#: How many seconds ranks wait for each other to arrive, unless their process group gives up sooner.
TIMEOUT = 300.0
#: A rank that has arrived may work for any time, but is taken for dead after this long without a heartbeat.
SILENCE = 20.0
# Both engines limit the size of a value.
_PART = 1 << 20


class Board(Protocol):
    """A key-value store that all ranks reach. No method waits for another rank."""

    def put(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...
    def has(self, key: str) -> bool: ...
    def remove(self, key: str) -> None: ...


class _Message(msgspec.Struct, array_like=True):
    body: Any = None
    #: The class, text and errno of a failure.
    error: tuple[str, str, int | None] | None = None


@dataclass(frozen=True)
class Team:
    """The ranks of a group. They must make their calls on one `channel` in the same order, one at a time."""

    board: Board
    rank: int
    size: int
    timeout: float
    channel: str = "tensorkeep"
    #: The key that `disband` sets, for a team that can end.
    farewell: str | None = None

    def disband(self) -> None:
        """Say that this rank will make no more calls, which spares the others the timeout."""
        if self.farewell:
            with suppress(RuntimeError):
                self.board.put(self.farewell, b"1")

    def is_disbanded(self) -> bool:
        return self.farewell is not None and self.board.has(self.farewell)

    @property
    def pause(self) -> float:
        """The longest sleep between two looks at the board. It bounds the load of a large team on the store."""
        return 0.02 + self.size / 4000

    @contextmanager
    def call(self, what: str) -> Iterator[Call]:
        """`what` names the call in errors, and must be the same on every rank."""
        call = (_Member if self.rank else _Leader)(self, what)
        ended = threading.Event()
        heart = threading.Thread(target=call.beat_until, args=(ended,), name="tensorkeep-heart", daemon=True)
        with suppress(RuntimeError):  # no thread starts while the interpreter exits
            heart.start()
        try:
            yield call
        except BaseException as error:
            with suppress(CheckpointError):
                call.fail(error)
            raise
        finally:
            ended.set()
            if heart.is_alive():
                heart.join()
            with suppress(CheckpointError):
                call.close()


class Call:
    """Each round is a `gather` and then a `scatter`. Work that may fail on one rank belongs inside `gather`."""

    def __init__(self, team: Team, what: str) -> None:
        self.team, self.what, self.leads = team, what, team.rank == 0
        self._box = os.urandom(8).hex()
        self._round = 0
        self._disbanded: float | None = None
        self._silence = min(SILENCE, team.timeout)

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank. Rank 0 gets the results, which must be plain data. A failure fails all."""
        raise NotImplementedError

    def scatter(self, answers: Sequence[T]) -> T:
        """Give each rank its own of rank 0's `answers`."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def agree(self, work: Callable[[], Any], decide: Callable[[list[Any]], T] = lambda _: None) -> T:  # type: ignore[assignment,return-value]
        """A round in which rank 0 gives everyone the same answer."""
        results = self.gather(work)
        return self.scatter([decide(results)] * self.team.size if self.leads else [])

    def close(self) -> None:
        self._remove(f"{self._box}/beat")

    def beat_until(self, ended: threading.Event) -> None:
        with suppress(CheckpointError):
            while not ended.wait(self._silence / 10):
                self._put(f"{self._box}/beat", os.urandom(8))

    def _ask(self, method: Callable[..., T], key: str, *value: bytes) -> T:
        try:
            return method(f"{self.team.channel}/{key}", *value)
        except RuntimeError as error:
            raise MissingRankError(
                f"Could not {self.what}: the ranks' key-value store is gone, so its host has probably died "
                f"({str(error).partition(chr(10))[0]}). Restart the job."
            ) from error

    def _put(self, key: str, value: bytes) -> None:
        self._ask(self.team.board.put, key, value)

    def _get(self, key: str) -> bytes | None:
        return self._ask(self.team.board.get, key)

    def _remove(self, key: str) -> None:
        self._ask(self.team.board.remove, key)

    def _send(self, key: str, message: _Message) -> None:
        data = msgspec.msgpack.encode(message)
        for at in range(_PART, len(data), _PART):
            self._put(f"{key}+{at}", data[at : at + _PART])
        self._put(key, len(data).to_bytes(8) + data[:_PART])

    def _receive(self, key: str) -> _Message | None:
        if (first := self._get(key)) is None:
            return None
        keys = [f"{key}+{at}" for at in range(_PART, int.from_bytes(first[:8]), _PART)]
        data = b"".join([first[8:], *(self._get(part) or b"" for part in keys)])
        with suppress(CheckpointError):  # the store's host may leave as soon as it sees this receipt
            for part in (*keys, key):
                self._remove(part)
        return msgspec.msgpack.decode(data, type=_Message)

    def _looks(self) -> Iterator[float]:
        """The seconds since the first look, at intervals that grow with the wait."""
        start = time.monotonic()
        while True:
            yield (waited := time.monotonic() - start)
            time.sleep(min(self.team.pause, 0.0002 + waited / 32))

    def _check_arrival(self, waited: float, absent: list[int]) -> None:
        if self._disbanded is None and waited > 0.1 and self._ask(lambda _: self.team.is_disbanded(), ""):
            self._disbanded = waited
        if self._disbanded is not None and waited > self._disbanded + 1:  # it may have had its answer just before us
            raise MissingRankError(f"Could not {self.what}: another rank has left the run. See its output for why.")
        if waited > self.team.timeout:
            raise MissingRankError(
                f"Could not {self.what}: rank {some(absent)} of {self.team.size} did not arrive within "
                f"{self.team.timeout:g} s. With sharded tensors or group=, every rank of the group must make the "
                "call. If they are only slow, raise timeout=."
            )

    def _died(self, rank: int) -> MissingRankError:
        return MissingRankError(
            f"Could not {self.what}: rank {rank} has not answered for {self._silence:g} s, so it has probably died. "
            "Restart the job."
        )

    def _describe(self, error: BaseException) -> _Message:
        known = isinstance(error, CheckpointError)
        text = f"{error}" if known else f"{type(error).__name__}: {error}"
        text = f"On rank {self.team.rank}: {text}".encode(errors="backslashreplace").decode()
        return _Message(error=(type(error).__name__ if known else "", text, getattr(error, "errno", None)))


def _rebuilt(name: str, text: str, errno: int | None) -> CheckpointError:
    """Another rank's error, in its own class, so that all ranks handle it alike."""
    cls: Any = MissingRankError if name == MissingRankError.__name__ else getattr(errors, name, CheckpointError)
    return cls(text, errno) if issubclass(cls, StorageError) else cls(text)  # type: ignore[no-any-return]


class _Leader(Call):
    def __init__(self, team: Team, what: str) -> None:
        super().__init__(team, what)
        self._boxes: dict[int, str] = {}
        self._unread: list[str] = []
        self._failure: _Message | None = None

    def _admit(self) -> None:
        absent, other = list(range(1, self.team.size)), None
        try:
            for waited in self._looks():
                late = waited > self.team.timeout
                for rank in reversed(absent):  # until the last look, one rank that is not there is enough to know
                    if found := self._get(f"{self._box}/{rank}"):
                        self._remove(f"{self._box}/{rank}")
                        self._boxes[rank], what = msgspec.msgpack.decode(found)
                        other = other or (what != os.fsencode(self.what) and (rank, os.fsdecode(what)))
                    elif not late:
                        break
                if not (absent := [rank for rank in absent if rank not in self._boxes]):
                    break
                self._check_arrival(waited, absent)
        finally:
            self._put("open", b"")  # not removed: a rank may be between looking for it and reading it
        if other:
            raise UsageError(
                f"Rank 0 is trying to {self.what}, and rank {other[0]} to {other[1]}. "
                "Every rank must make the same collective calls, in the same order."
            )

    def _hear(self, rank: int) -> _Message:
        box, beat, heard = self._boxes[rank], None, 0.0
        for waited in self._looks():
            if (message := self._receive(f"{box}/up{self._round}")) is not None:
                return message
            if waited - heard > self._silence / 4 and (now := self._get(f"{box}/beat")) not in (None, beat):
                beat, heard = now, waited
            if waited - heard > self._silence:
                break
        del self._boxes[rank]
        raise self._died(rank)

    def gather(self, work: Callable[[], T]) -> list[T]:
        if not self._round:
            self._put("open", self._box.encode())
        own: Exception | None = None
        try:
            results = [work()]
        except Exception as error:
            own = error
        try:
            if not self._round:
                self._admit()
            # Even after a failure all are heard, so that none is still writing when its files are removed.
            messages = [self._hear(rank) for rank in range(1, self.team.size)]
        except CheckpointError:
            if own is None:
                raise
        if own is not None:
            raise own
        for message in messages:
            if message.error:
                self._failure = message
                raise _rebuilt(*message.error)
        return results + [message.body for message in messages]

    def _tell(self, rank: int, message: _Message) -> None:
        self._unread.append(f"{self._boxes[rank]}/down{self._round}")
        self._send(self._unread[-1], message)

    def scatter(self, answers: Sequence[T]) -> T:
        self._unread.clear()
        for rank in self._boxes:
            self._tell(rank, _Message(answers[rank]))
        self._round += 1
        return answers[0]

    def fail(self, error: BaseException) -> None:
        self._put("open", b"")
        self._unread.clear()
        for rank in self._boxes:
            self._tell(rank, self._failure or self._describe(error))

    def close(self) -> None:
        # This process may host the store, which must outlive the last message.
        for waited in self._looks():
            while self._unread and not self._ask(self.team.board.has, self._unread[-1]):
                self._unread.pop()
            if not self._unread or waited > self._silence / 4:
                break
        super().close()


class _Member(Call):
    #: The mailbox of the rank 0 that was last seen to open a call.
    _leader: bytes | None = None
    _posted = False

    def gather(self, work: Callable[[], T]) -> list[T]:
        try:
            message = _Message(work())
        except Exception as own:
            self._post(self._describe(own))
            try:
                self.scatter(())
            except CheckpointError as agreed:
                # Of several failures, all ranks raise the kind that rank 0 chose.
                if isinstance(own, CheckpointError) and type(agreed) not in (type(own), MissingRankError):
                    raise
            raise
        self._post(message)
        return []

    def _post(self, message: _Message) -> None:
        self._posted = True
        self._send(f"{self._box}/up{self._round}", message)

    def _join(self) -> None:
        if (token := self._get("open")) and token != self._leader:
            self._leader = token
            self._put(f"{token.decode()}/{self.team.rank}", msgspec.msgpack.encode([self._box, os.fsencode(self.what)]))

    def scatter(self, answers: Sequence[T]) -> T:
        alive, beat, heard = self._round > 0, None, 0.0
        for waited in self._looks():
            if (message := self._receive(f"{self._box}/down{self._round}")) is not None:
                break
            if not self._round:
                self._join()
            leader = self._leader if waited - heard > self._silence / 4 else None
            if leader and (now := self._get(f"{leader.decode()}/beat")) not in (None, beat):
                # Only a change shows life: the token may be left from before the job was restarted.
                alive, beat, heard = alive or beat is not None, now, waited
            if alive and waited - heard > self._silence:
                raise self._died(0)
            if not alive:
                self._check_arrival(waited, [0])
        assert message is not None
        if message.error:
            raise _rebuilt(*message.error)
        self._round, self._posted = self._round + 1, False
        return message.body  # type: ignore[no-any-return]

    def fail(self, error: BaseException) -> None:
        if not self._posted:
            self._post(self._describe(error))
