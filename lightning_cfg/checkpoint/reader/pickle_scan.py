"""Reject pickles that would exhaust or crash the C unpickler.

The unpickler allocates its memo and its buffers with sizes from the file, and hashes nested tuples with no
limit on depth or time. A subclass cannot override any of that.
"""

import pickle
import pickletools
import re
from collections.abc import Callable, Sequence
from functools import cache

MAX_KEY_SIZE = 1000
MAX_INTEGER_BYTES = 1750  # Python refuses to print more than 4,300 digits.

_Matcher = Callable[[bytes, int], re.Match[bytes] | None]

_PUSH, _SIZED, _PUT, _GET, _MARK, _DROP, _TUPLE, _POP_TO_MARK, _OTHER, _REJECTED = range(10)
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_NAMES_BY_ACTION = {
    _PUSH: "NONE NEWTRUE NEWFALSE BININT BININT1 BININT2 BINFLOAT "
    "EMPTY_TUPLE EMPTY_LIST EMPTY_DICT EMPTY_SET",
    _SIZED: "LONG1 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 BINUNICODE SHORT_BINUNICODE BINUNICODE8",
    _PUT: "BINPUT LONG_BINPUT",
    _GET: "BINGET LONG_BINGET",
    _MARK: "MARK",
    _DROP: "REDUCE NEWOBJ NEWOBJ_EX BUILD APPEND STACK_GLOBAL BINPERSID PROTO",
    _TUPLE: "TUPLE1 TUPLE2 TUPLE3",
    _POP_TO_MARK: "TUPLE APPENDS SETITEMS ADDITEMS FROZENSET POP_MARK",
    _OTHER: "SETITEM POP MEMOIZE GLOBAL LONG4 FRAME STOP",
}


def _make_opcode_table() -> list[tuple[int, int, int]]:
    """Return, by opcode of protocols 2 to 5, its action, its argument width and the net stack decrease."""
    actions = {name: action for action, names in _NAMES_BY_ACTION.items() for name in names.split()}
    table = [(_REJECTED, 0, 0)] * 256
    for opcode in pickletools.opcodes:
        width = _LENGTH_BYTES.get(opcode.arg.n, max(opcode.arg.n, 0)) if opcode.arg else 0
        stack_decrease = len(opcode.stack_before) - len(opcode.stack_after)
        table[ord(opcode.code)] = (actions.get(opcode.name, _REJECTED), width, stack_decrease)
    return table


@cache
def _compile_tensor_matchers(index_bits: int) -> tuple[_Matcher, _Matcher]:
    """Return matchers for the opcodes of a plain tensor: from its first mark, and from the end of its key.

    The scan skips a match in one step. The matched opcodes hash nothing, close each mark that they open, and
    set only memo indices of at most ``index_bits``. Their tuples are small and need no memo entry, because a
    persistent id must not hold another tuple.
    """
    get, integer = rb"(?:h.|j....)", rb"(?:K.|M..|J....)"
    put = rb"r..[\x00-\x%02x]\x00" % min((1 << index_bits) - 1 >> 16, 255)
    name = b"X(?:%b)" % b"|".join(rb"\x0%d\0\0\0.{%d}" % (length, length) for length in range(1, 8))
    storage = rb"\(" + get + get + name + put + get + integer + b"t" + put + b"Q"
    sizes = rb"(?:\)|(?:%b\x85|%b%b\x86|%b{3}\x87|\(%b{4,8}t)%b)" % (*[integer] * 5, put)
    hooks = get + rb"\)R" + put
    call = rb"\(" + storage + integer + sizes + sizes + rb"[\x88\x89]" + hooks + b"t" + put + b"R" + put
    return re.compile(call, re.DOTALL).match, re.compile(put + get + call, re.DOTALL).match


_OPCODE_TABLE = _make_opcode_table()
_OVERSIZED = MAX_KEY_SIZE + 1


def sanitize_pickle(data: bytes) -> bytearray:
    """Return a copy of the pickle that is safe to load, or raise ``ValueError`` or ``LookupError``.

    It simulates the unpickler's stack, with the number of values that hashing visits in place of each object.
    """
    sanitized = bytearray(data)
    stack: list[int] = []
    marks: list[int] = []
    memo: dict[int, int] = {}
    match_tensor, match_keyed_tensor = _compile_tensor_matchers(max(len(data).bit_length(), 16))
    has_skipped_tensor = False
    parse_integer = int.from_bytes
    end = 0
    while True:
        position = end
        action, width, stack_decrease = _OPCODE_TABLE[data[position]]
        end = position + 1 + width
        if action == _PUT:
            index = parse_integer(data[position + 1 : end], "little")
            if index > position:
                raise ValueError(f"its pickle requires a memo of {index} entries")
            memo[index] = stack[-1]
        elif action == _PUSH:
            stack.append(1)
        elif action == _GET:
            stack.append(memo.get(parse_integer(data[position + 1 : end], "little"), 1))
        elif action == _SIZED:
            end += parse_integer(data[position + 1 : end], "little")
            stack.append(1)
            if tensor := match_keyed_tensor(data, end):
                stack.append(1)
                end, has_skipped_tensor = tensor.end(), True
        elif action == _DROP:
            if stack_decrease:
                del stack[-stack_decrease:]
        elif action == _TUPLE:
            stack[-stack_decrease - 1 :] = (_compute_tuple_size(stack[-stack_decrease - 1 :]),)
        elif action == _MARK:
            if tensor := match_tensor(data, position):
                end, has_skipped_tensor = tensor.end(), True
            else:
                marks.append(len(stack))
        elif action == _POP_TO_MARK:
            _pop_to_mark(data[position:end], stack, marks.pop())
        elif (opcode := data[position : position + 1]) == pickle.SETITEM:
            _pop_to_mark(pickle.SETITEMS, stack, len(stack) - 2)
        elif opcode == pickle.POP:
            (marks if marks and marks[-1] == len(stack) else stack).pop()
        elif opcode == pickle.MEMOIZE and not has_skipped_tensor:  # It needs the exact memo size.
            memo[len(memo)] = stack[-1]
        elif opcode == pickle.GLOBAL:
            end = data.index(b"\n", data.index(b"\n", end) + 1) + 1
            stack.append(1)
        elif opcode == pickle.LONG4:
            if (length := parse_integer(data[position + 1 : end], "little")) > MAX_INTEGER_BYTES:
                raise ValueError(f"it holds an integer of more than {MAX_INTEGER_BYTES} bytes")
            end += length
            stack.append(1)
        elif opcode == pickle.FRAME:
            # A frame size is only a hint, but a wrong one makes the unpickler skip bytes that were scanned.
            sanitized[position + 1 : end] = bytes(width)
        elif opcode == pickle.STOP:
            return sanitized
        else:
            raise ValueError(f"its pickle has the unexpected opcode {opcode!r} at byte {position}")


def _pop_to_mark(opcode: bytes, stack: list[int], start: int) -> None:
    sizes = stack[start:]
    del stack[start:]
    if opcode in (pickle.SETITEMS, pickle.ADDITEMS, pickle.FROZENSET):
        keys = sizes[::2] if opcode == pickle.SETITEMS else sizes
        if max(keys, default=0) > MAX_KEY_SIZE:
            raise ValueError(f"a key is a tuple of more than {MAX_KEY_SIZE} values")
    if opcode in (pickle.TUPLE, pickle.FROZENSET):
        stack.append(_compute_tuple_size(sizes))


def _compute_tuple_size(sizes: Sequence[int]) -> int:
    size = sum(sizes)
    return size + 1 if size < MAX_KEY_SIZE else _OVERSIZED
