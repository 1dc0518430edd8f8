"""The instructions of pickle protocols 0 to 5.

The standard unpickler is unsafe even with `find_class` replaced: it allocates by memo indices and lengths
from the file, and hashing a crafted key hangs it or overflows the C stack. This one allocates only what it
has read and hashes nothing, for even a dict is an `Object` here.
"""

from __future__ import annotations

import codecs
import struct
from collections.abc import Callable
from typing import Any

from ....stores import File
from . import Global, Object

_MOST_INTEGER_BYTES = 1 << 16
_FIRST_READ = 1 << 12


def _no_references(reference: Any) -> Any:
    raise ValueError("it refers to data outside itself")


def loads(data: bytes, persistent: Callable[[Any], Any] = _no_references) -> Any:
    """`persistent` resolves references to outside data. Malformed data raises what `errors.parsing` expects."""
    return _run(data, persistent)[0]


def load_at(file: File, offset: int, persistent: Callable[[Any], Any] = _no_references) -> tuple[Any, int]:
    """A pickle of unknown length within a file, and where it ends."""
    count = _FIRST_READ
    while True:
        try:
            value, length = _run(file.read(offset, min(count, file.size - offset)), persistent)
            return value, offset + length
        except EOFError:
            if offset + count >= file.size:
                raise
            count *= 8


_U16, _I32, _U32, _F64 = (struct.Struct(code).unpack_from for code in ("<H", "<i", "<I", ">d"))


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _old_text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. This way either can be had."""
    return data.decode("utf-8", "surrogateescape")


def _integer(data: bytes) -> int:
    if len(data) > _MOST_INTEGER_BYTES:
        raise ValueError(f"an integer has {len(data):,} bytes, past the limit of {_MOST_INTEGER_BYTES:,}")
    return int.from_bytes(data, "little", signed=True)


# Opcodes that are followed by a length of so many bytes, and then by the value.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8D: (8, _text),
    ord("U"): (1, _old_text),
    ord("T"): (4, _old_text),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytearray),
    0x8A: (1, _integer),
    0x8B: (4, _integer),
}
# Opcodes that are followed by a line of text.
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    ord("L"): lambda line: int(line.removesuffix(b"L")),
    ord("F"): float,
    ord("S"): lambda line: _old_text(codecs.escape_decode(line[1:-1])[0]),
    ord("V"): lambda line: line.decode("raw-unicode-escape"),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _line(data: bytes, at: int) -> tuple[bytes, int]:
    end = data.find(b"\n", at)
    if end < 0:
        raise EOFError("it ends early")
    return data[at:end], end + 1


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 2000:
        raise ValueError("a class has an impossible name")
    return Global(f"{_OLD_MODULES.get(module, module)}.{name}")


def _call(function: Any, args: Any) -> Object:
    if type(args) is not tuple:
        raise ValueError("the arguments of a call are not a tuple")
    if type(function) is not Global:
        return Object("call", (function, args))
    if function.name == "copyreg._reconstructor" and type(args[0]) is Global:  # an instance, before protocol 2
        return Object(args[0].name, () if args[2] is None else args[2] if type(args[2]) is tuple else args[2:])
    return Object(function.name, args)


def _object(target: Any) -> Object:
    if type(target) is not Object:
        raise ValueError(f"it treats a {type(target).__name__} as an object")
    return target


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is list:
        target += items
    elif _object(target).items is None:
        target.items = items
    else:
        target.items += items


def _set_items(target: Any, pairs: list[Any]) -> None:
    if len(pairs) % 2:
        raise ValueError("a key has no value")
    if _object(target).pairs is None:
        target.pairs = pairs
    else:
        target.pairs += pairs


def _run(data: bytes, persistent: Callable[[Any], Any]) -> tuple[Any, int]:
    # One loop with the commonest opcodes first, and in decimal, because its speed is that of opening a file.
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at, size = 0, len(data)
    try:
        while True:
            op = data[at]
            at += 1
            if op == 114:  # LONG_BINPUT
                memo[_U32(data, at)[0]] = stack[-1]
                at += 4
            elif op == 104:  # BINGET
                stack.append(memo[data[at]])
                at += 1
            elif op == 75:  # BININT1
                stack.append(data[at])
                at += 1
            elif op == 88:  # BINUNICODE
                start = at + 4
                at = start + _U32(data, at)[0]
                stack.append(data[start:at].decode("utf-8", "surrogatepass"))
            elif op == 40:  # MARK
                outer.append(stack)
                stack = []
            elif op == 116:  # TUPLE
                items, stack = stack, outer.pop()
                stack.append(tuple(items))
            elif op == 82 or op == 129:  # REDUCE, NEWOBJ
                args = stack.pop()
                stack[-1] = _call(stack[-1], args)
            elif op == 148:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif op == 113:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif op == 133:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif op == 134:  # TUPLE2
                last = stack.pop()
                stack[-1] = (stack[-1], last)
            elif op == 41:  # EMPTY_TUPLE
                stack.append(())
            elif op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            elif op == 81:  # BINPERSID
                stack[-1] = persistent(stack[-1])
            elif op == 71:  # BINFLOAT
                stack.append(_F64(data, at)[0])
                at += 8
            elif op == 77:  # BININT2
                stack.append(_U16(data, at)[0])
                at += 2
            elif op == 74:  # BININT
                stack.append(_I32(data, at)[0])
                at += 4
            elif op == 106:  # LONG_BINGET
                stack.append(memo[_U32(data, at)[0]])
                at += 4
            elif op == 140:  # SHORT_BINUNICODE
                start = at + 1
                at = start + data[at]
                stack.append(_text(data[start:at]))
            elif op == 125:  # EMPTY_DICT
                stack.append(Object("builtins.dict"))
            elif op == 117:  # SETITEMS
                items, stack = stack, outer.pop()
                _set_items(stack[-1], items)
            elif op == 98:  # BUILD
                state = stack.pop()
                _object(stack[-1]).state = state
            elif op == 101 or op == 144:  # APPENDS, ADDITEMS
                items, stack = stack, outer.pop()
                _append(stack[-1], items)
            elif op == 46:  # STOP
                return stack.pop(), at
            elif op in b"ld1oi\x91":  # the others that take everything since the mark
                items, stack = stack, outer.pop()
                at = _close_mark(op, items, stack, data, at)
            else:
                at = _rare(op, stack, memo, data, at, persistent)
    except (LookupError, struct.error, UnicodeDecodeError) as error:
        if at >= size or type(error) is struct.error:
            raise EOFError("it ends early") from None
        raise ValueError(f"the instruction before its byte {at:,} makes no sense") from None


def _named_class(data: bytes, at: int) -> tuple[Global, int]:
    module, at = _line(data, at)
    name, at = _line(data, at)
    return _global(module.decode(), name.decode()), at


def _close_mark(op: int, items: list[Any], stack: list[Any], data: bytes, at: int) -> int:
    if op == ord("l"):
        stack.append(items)
    elif op == ord("d"):
        stack.append(Object("builtins.dict"))
        _set_items(stack[-1], items)
    elif op == ord("o"):
        stack.append(_call(items[0], tuple(items[1:])))
    elif op == ord("i"):
        cls, at = _named_class(data, at)
        stack.append(_call(cls, tuple(items)))
    elif op == 0x91:
        stack.append(Object("builtins.frozenset", (items,)))
    return at


def _rare(op: int, stack: list[Any], memo: dict[int, Any], data: bytes, at: int, persistent: Any) -> int:
    if op == 0x80:  # PROTO
        return at + 1
    if op == 0x95:  # FRAME
        return at + 8
    if op in _COUNTED:
        width, convert = _COUNTED[op]
        start = at + width
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise EOFError("it ends early")
        stack.append(convert(data[start:at]))
    elif op == ord("]"):
        stack.append([])
    elif op == ord("a"):
        _append(stack[-2], [stack.pop()])
    elif op == ord("s"):
        _set_items(stack[-3], [stack.pop(-2), stack.pop()])
    elif op == 0x87:  # TUPLE3
        stack.append((stack.pop(-3), stack.pop(-2), stack.pop()))
    elif op == ord("c"):
        cls, at = _named_class(data, at)
        stack.append(cls)
    elif op == 0x93:  # STACK_GLOBAL
        stack.append(_global(stack.pop(-2), stack.pop()))
    elif op == 0x8F:  # EMPTY_SET
        stack.append(Object("builtins.set"))
    elif op == 0x92:  # NEWOBJ_EX
        keywords, made = _object(stack.pop()), _call(stack.pop(-2), stack.pop())
        made.args = (made.args, keywords)
        stack.append(made)
    elif op == ord("0"):
        stack.pop()
    elif op == ord("2"):
        stack.append(stack[-1])
    elif op in _LINES or op in b"Ppg":
        line, at = _line(data, at)
        if op in _LINES:
            stack.append(_LINES[op](line))
        elif op == ord("P"):
            stack.append(persistent(line.decode()))
        elif not 0 <= int(line) < 1 << 32:
            raise ValueError("a memo index is out of range")
        elif op == ord("p"):
            memo[int(line)] = stack[-1]
        else:
            stack.append(memo[int(line)])
    else:
        raise ValueError(f"it has the unknown instruction {op:#04x} at its byte {at - 1:,}")
    return at
