"""Rank 0's part in a save: one manifest from the ranks' offers, and who is to write what."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec

from .. import dtypes, lazy
from ..errors import UsageError, some
from ..formats.native import manifest
from ..tensor import Origin, Shape, Tensor
from ..tree import codec
from .merging import Merger, plain
from .offers import Box, Offer, Outline, Report

#: A rank, its part of a tensor as a copy and numbered boxes, and the numbers there of the tensor and its first block.
_Holding: TypeAlias = tuple[int, int, tuple[int, ...], int, int]
#: For each box and checksum, the ranks that have it, each with the block's number there.
_Blocks: TypeAlias = dict[tuple[int, bytes | int], list[tuple[int, int]]]


@dataclass
class _Task:
    """The blocks that a rank is to write, and the piece of the manifest that each will fill in."""

    blocks: list[int] = field(default_factory=list)
    pieces: list[manifest.Piece] = field(default_factory=list)
    nbytes: int = 0


class Division:
    """The manifest of all the ranks' states, and the share of each in writing it."""

    def __init__(self, offers: Sequence[bytes]) -> None:
        self._offers = list(map(msgspec.msgpack.Decoder(Offer).decode, offers))
        self._boxes: list[Box] = []
        self._tiles = functools.cache(functools.partial(_tiles, self._boxes))
        self._origins: dict[Origin, int] = {}
        self._entries: list[manifest.Entry] = []
        self._files: list[manifest.DataFile] = []
        self._stand_ins: list[Tensor] = []
        self._shared: list[tuple[int, manifest.Piece, list[tuple[int, int]]]] = []
        self.tasks = [_Task() for _ in offers]
        #: For each rank, the place in the manifest of each of its tensors.
        self._places = [[0] * len(offer.held) for offer in self._offers]
        for (name, dtype, shape), (origin, holdings) in self._holdings().items():
            self._add(manifest.Entry(name, dtype, shape, origin, []), holdings)
        self._spread()
        self.tree = self._merged_tree()
        self.metadata = plain(Merger(len(offers)).merge(self._each([offer.metadata for offer in self._offers])))
        #: Each rank's extras.
        self.extras = [codec.decode(msgspec.json.decode(offer.extras)) for offer in self._offers]
        self.nbytes = sum(tensor.nbytes for tensor in self._stand_ins)

    @staticmethod
    def _each(spellings: Sequence[bytes]) -> list[tuple[list[int], Any]]:
        ranks: dict[bytes, list[int]] = {}
        for rank, spelt in enumerate(spellings):
            ranks.setdefault(spelt, []).append(rank)
        return [(who, codec.decode(msgspec.json.decode(spelt))) for spelt, who in ranks.items()]

    def _holdings(self) -> dict[tuple[str, str, Shape], tuple[int, list[_Holding]]]:
        found: dict[tuple[str, str, Shape], tuple[int, list[_Holding]]] = {}
        numbers: dict[Box, int] = {}

        @functools.cache
        def lists(spelt: bytes) -> list[list[_Holding]]:
            outline = msgspec.json.decode(spelt, type=Outline)
            origins = [self._origins.setdefault(origin, len(self._origins)) for origin in outline.origins]
            return [found.setdefault(tensor[:3], (origins[tensor[3]], []))[1] for tensor in outline.tensors]

        for rank, offer in enumerate(self._offers):
            parts = [(copy, tuple(numbers.setdefault(b, len(numbers)) for b in boxes)) for copy, boxes in offer.parts]
            block = 0
            for number, (holdings, part) in enumerate(zip(lists(offer.outline), offer.held)):
                copy, boxes = parts[part]
                holdings.append((rank, copy, boxes, number, block))
                block += len(boxes)
        self._boxes += numbers
        return found

    def _blocks(self, shape: Shape, holdings: Sequence[_Holding]) -> _Blocks | None:
        """The distinct blocks of these holdings, if they make up exactly one tensor."""
        blocks: _Blocks = {}
        for rank, _, boxes, _, block in holdings:
            sums = self._offers[rank].sums
            for box in boxes:
                blocks.setdefault((box, sums[block] or rank), []).append((rank, block))
                block += 1
        return blocks if self._tiles(shape, tuple([box for box, _ in blocks])) else None

    def _add(self, entry: manifest.Entry, holdings: list[_Holding]) -> None:
        if (blocks := self._blocks(entry.shape, holdings)) is not None:
            self._add_version(entry, holdings, blocks)
            return
        # The copies differ, so each is a tensor of its own.
        copies: dict[int, list[_Holding]] = {}
        for holding in holdings:
            copies.setdefault(holding[1], []).append(holding)
        versions: dict[frozenset[Any], tuple[list[_Holding], _Blocks]] = {}
        outside = [each for copy in copies.values() if not any(each[2] for each in copy) for each in copy]
        for copy in [copy for copy in copies.values() if any(each[2] for each in copy)] or [holdings]:
            if (blocks := self._blocks(entry.shape, copy)) is None:
                raise UsageError(
                    f"Cannot save {entry.name!r}: the shards on rank {some(each[0] for each in copy)} do not make "
                    f"up one tensor of shape {list(entry.shape)}. Give a group= with every rank that has a part of "
                    "it, and check that its replicas are equal."
                )
            members, known = versions.setdefault(frozenset(blocks), ([] if versions else outside, {}))
            members += copy
            for key, holders in blocks.items():
                known.setdefault(key, []).extend(holders)
        for members, blocks in versions.values():
            self._add_version(msgspec.structs.replace(entry, pieces=[]), members, blocks)

    def _add_version(self, entry: manifest.Entry, holdings: Sequence[_Holding], blocks: _Blocks) -> None:
        place, dtype = len(self._entries), dtypes.parse(entry.dtype)
        self._entries.append(entry)
        self._stand_ins.append(Tensor(dtype, entry.shape))
        for holding in holdings:
            self._places[holding[0]][holding[3]] = place
        for (box, _), holders in blocks.items():
            corner, shape = self._boxes[box]
            piece = manifest.Piece(0, 0, 0, 0, corner, shape) if len(blocks) > 1 else manifest.Piece(0, 0, 0, 0)
            entry.pieces.append(piece)
            if len(holders) == 1:
                self._assign(math.prod(shape) * dtype.itemsize, piece, *holders[0])
            else:
                self._shared.append((math.prod(shape) * dtype.itemsize, piece, holders))

    def _assign(self, nbytes: int, piece: manifest.Piece, rank: int, block: int) -> None:
        task = self.tasks[rank]
        task.blocks.append(block)
        task.pieces.append(piece)
        task.nbytes += nbytes

    def _spread(self) -> None:
        """Give each replicated block, largest first, to the holder that has the least to write so far."""
        for nbytes, piece, holders in sorted(self._shared, key=lambda shared: -shared[0]):
            self._assign(nbytes, piece, *min(holders, key=lambda holder: self.tasks[holder[0]].nbytes))

    def _merged_tree(self) -> Any:
        alike: dict[tuple[bytes, tuple[int, ...]], list[int]] = {}
        for rank, (offer, places) in enumerate(zip(self._offers, self._places)):
            alike.setdefault((offer.tree, tuple(places)), []).append(rank)
        variants = [
            (who, codec.decode(msgspec.json.decode(tree), [self._stand_ins[place] for place in places]))
            for (tree, places), who in alike.items()
        ]
        self._numbers = {id(tensor): place for place, tensor in enumerate(self._stand_ins)}
        return Merger(len(self._offers), self._numbers).merge(variants)

    def finish(self, reports: Sequence[bytes], extras: Any) -> manifest.Manifest:
        """The manifest, given each rank's report of where it has put its blocks."""
        for task, report in zip(self.tasks, map(msgspec.msgpack.Decoder(Report).decode, reports)):
            first = len(self._files)
            self._files += report.files
            for piece, (file, offset, nbytes, block) in zip(task.pieces, report.places, strict=True):
                piece.file, piece.offset, piece.nbytes, piece.block = first + file, offset, nbytes, block
        return manifest.Manifest(
            metadata=codec.encode(self.metadata),
            extras=codec.encode(extras),
            files=self._files,
            origins=list(self._origins),
            tree=codec.encode(self.tree, self._numbers),
            tensors=self._entries,
        )


def _tiles(boxes: Sequence[Box], shape: Shape, numbers: tuple[int, ...]) -> bool:
    # An empty tensor has nothing to cover, but two versions of it would pass for a tiling.
    return len(set(numbers)) == len(numbers) and lazy.tiles(shape, [boxes[number] for number in numbers])
