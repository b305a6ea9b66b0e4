"""Gives a set back its order, which depends on its past as well as on its members.

A layout is the size of CPython's hash table, the members, the slot of each, and the slots that
removed members have left.
"""

from __future__ import annotations

import operator
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_MEMBERS = 200_000
WORD = 8
MASK_AT, TABLE_AT = 4, 5  # In words, from the start of a set.
REMOVED = -1  # The hash in a slot that a member has left.
STAND_IN = 1 << 59  # Added to a slot, it makes a number that goes to that slot.

word: Any = None


def words(address: int, count: int) -> Any:
    global word
    if not word:  # `ctypes` itself would take longer to import than most checkpoints take.
        word = type("word", (__import__("_ctypes")._SimpleCData,), {"_type_": "q"})
    return (word * count).from_address(address)[:]


def layout(members: set[Any]) -> Any:
    """None if adding the members in their order makes the same set."""
    if not 1 < len(members) <= MAX_MEMBERS or sys.maxsize < STAND_IN:
        return None
    order = list(members)
    kinds: set[Any] = set(map(type, order))
    if any(kind.__hash__ is object.__hash__ for kind in kinds):
        return None  # Their addresses decide.
    copy = set(order)
    if copy.__sizeof__() == members.__sizeof__() and all(map(operator.is_, copy, order)):
        return None
    head = words(id(members), TABLE_AT + 1)
    if head[MASK_AT - 1] != len(order):
        return None  # This build of Python keeps its sets in another way.
    size = head[MASK_AT] + 1
    table = words(head[TABLE_AT], 2 * size)
    used = [slot for slot in range(size) if table[2 * slot]]
    slots = [slot for slot in used if table[2 * slot + 1] != REMOVED]
    return size, order, slots, [slot for slot in used if table[2 * slot + 1] == REMOVED]


def arrange(members: set[Any], layout: Any) -> None:
    """Fills every slot that was in use with a stand-in, and swaps each for its member in turn. A
    member passes the full slots, as it did at first, and takes the one that has just been freed."""
    size, order, slots, removed = layout
    stand_ins = [STAND_IN + slot for slot in slots + removed]
    if not members.isdisjoint(range(STAND_IN, STAND_IN + size)):
        return
    members.clear()
    members.update(stand_ins)
    if members.__sizeof__() != set.__basicsize__ + (size > 8) * size * 2 * WORD:
        # An update from a dict makes room for twice its length at once.
        spare = (n for n in range(STAND_IN, STAND_IN + size) if n not in members)
        stand_ins += [n for n, _ in zip(spare, range(size // 4 + 1 - len(stand_ins)), strict=False)]
        members.clear()
        members.update(dict.fromkeys(stand_ins[: size // 4 + 1]))
        members.update(stand_ins)
    for member, stand_in in zip(order, stand_ins, strict=False):
        members.remove(stand_in)
        members.add(member)
    for stand_in in stand_ins[len(order) :]:
        members.remove(stand_in)
