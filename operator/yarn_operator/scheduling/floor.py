"""The rooms of one partition, indexed so that the best for a shape is found without looking at the rest.

A set of rooms is an int with a bit for each: two sets of 5,000 intersect in a fraction of a microsecond.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from yarn_operator.scheduling.room import Placed, Pools, Room
from yarn_operator.scheduling.shapes import Shape

MAX_CATCH_UP = 1000


@dataclass(slots=True)
class _Known:
    """Of one shape. A room that it does not fit is in neither set, until some of that room is freed."""

    hopeful: int
    stranding: int = 0
    freed_up_to: int = 0


class Floor:
    def __init__(self, rooms: Iterable[Room]) -> None:
        self.rooms = sorted(rooms, key=lambda room: room.host.name, reverse=True)  # the highest bit is found fastest
        # The lambdas below must not hold `self`: as a cycle, each pass's rooms would wait for a collection, and a
        # collection of those stops every bind for 50 ms or more.
        self.everywhere = everywhere = (1 << len(self.rooms)) - 1
        self._bits = {room.host.name: 1 << index for index, room in enumerate(self.rooms)}
        self._by_free_devices: dict[int, int] = defaultdict(int)
        for room in self.rooms:
            self._by_free_devices[room.free_devices] |= self._bits[room.host.name]
        self._suitable: dict[str, int] = defaultdict(lambda: everywhere)  # by selector, as far as we have seen
        self._known: dict[Shape, _Known] = defaultdict(lambda: _Known(everywhere))
        self._freed: list[int] = []  # the rooms in which some was freed between one search and the next
        self._just_freed = 0

    def named(self, nodes: Iterable[str]) -> int:
        return sum(self._bits.get(name, 0) for name in set(nodes))

    def add(self, room: Room, placed: Placed, sign: int) -> None:
        before, bit, levels = room.free_devices, self._bits[room.host.name], self._by_free_devices
        room.add(placed, sign)
        if room.free_devices != before:
            levels[room.free_devices] |= bit
            if levels[before] == bit:
                del levels[before]
            else:
                levels[before] ^= bit
        if sign < 0:
            self._just_freed |= bit

    def _known_of(self, shape: Shape) -> _Known:
        if self._just_freed:
            self._freed.append(self._just_freed)
            self._just_freed = 0
        known = self._known[shape]
        if behind := len(self._freed) - known.freed_up_to:
            for rooms in self._freed[known.freed_up_to :] if behind <= MAX_CATCH_UP else [self.everywhere]:
                known.hopeful |= rooms
            known.stranding &= ~known.hopeful
            known.freed_up_to += behind
        return known

    def fitting(self, shape: Shape, among: int) -> Iterator[tuple[Room, Pools]]:
        """The best first: where it strands no devices; then by the fewest free devices; then by name.

        That keeps whole nodes for large requests, and cpu work off idle GPUs. Change no room while you iterate.
        """
        known = self._known_of(shape)
        for room, bit in self._in_order(known.hopeful & among, shape):
            if (found := room.fit(shape)) is None:
                known.hopeful &= ~bit
                if room.host.unsuitable(shape):
                    self._suitable[shape.selector] &= ~bit
            elif room.would_strand_devices(shape):
                known.hopeful &= ~bit
                known.stranding |= bit
            else:
                yield room, found
        for room, bit in self._in_order(known.stranding & among, shape):
            if (found := room.fit(shape)) is None:
                known.stranding &= ~bit
            else:
                yield room, found

    def _in_order(self, among: int, shape: Shape) -> Iterator[tuple[Room, int]]:
        among &= self._suitable[shape.selector]
        for free_devices in sorted(self._by_free_devices) if among else ():
            left = among & self._by_free_devices[free_devices] if free_devices >= shape.device_count else 0
            while left:
                index = left.bit_length() - 1
                left ^= (bit := 1 << index)
                yield self.rooms[index], bit
