"""Who holds which cell. Sequences are paths in one tree, so a shared prefix is shared cells."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ...core.errors import OverloadedError

_RETRY_AFTER_MS = 250


@dataclass(slots=True, eq=False)
class Node:
    """One cell, or a whole bidirectional block."""

    parent: "Node | None"
    key: Hashable | None
    """What it holds, given its prefix. None if it can't be shared."""
    cells: Sequence[int]
    next_position: int
    children: dict[Hashable, "Node"] = field(default_factory=dict[Hashable, "Node"])
    users: int = 0


class CellTree:
    """Not thread-safe. A cell is free, live, unused (kept in case its prefix comes again), or out
    for a pass to write.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node(None, "root", (), 0)
        self._free = list(range(capacity - 1, -1, -1))
        # Oldest first, and each after all its children.
        self._unused: OrderedDict[Node, None] = OrderedDict()
        self.num_unused = 0
        self.num_live = 0
        self.num_reserved = 0
        """Promised to sequences, out of the free and the unused."""

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.num_unused - self.num_reserved

    def reserve(self, count: int) -> None:
        if count > self.num_available:
            raise OverloadedError(
                f"{count:,} cells don't fit: num_cells is {self.capacity:,}, "
                f"and {self.num_available:,} are available",
                _RETRY_AFTER_MS,
            )
        self.num_reserved += count

    def take(self, count: int) -> list[int]:
        """Cells that were reserved, for a pass to write. Unused prefixes are evicted for them."""
        while len(self._free) < count:
            node = next(iter(self._unused))
            del self._unused[node]
            self.num_unused -= len(node.cells)
            self._free += node.cells
            if node.parent is not None:
                del node.parent.children[node.key]
        self.num_reserved -= count
        return [self._free.pop() for _ in range(count)]

    def put_back(self, cells: Sequence[int]) -> None:
        self._free += cells

    def add(
        self, parent: Node, key: Hashable | None, cells: Sequence[int], next_position: int
    ) -> Node:
        """Holds the node for cells just written. If the tree has it already, they are freed."""
        key = None if parent.key is None else key
        if key in parent.children:
            self.put_back(cells)
            return self.hold(parent.children[key])
        node = Node(parent, key, cells, next_position, users=1)
        self.num_live += len(cells)
        if key is not None:
            parent.children[key] = node
        return node

    def hold(self, node: Node) -> Node:
        """Its parent must be held already."""
        if not node.users:
            del self._unused[node]
            self.num_unused -= len(node.cells)
            self.num_live += len(node.cells)
        node.users += 1
        return node

    def let_go(self, node: Node) -> None:
        """A path is let go from its tip."""
        node.users -= 1
        if node.users:
            return
        self.num_live -= len(node.cells)
        if node.key is None:
            self.put_back(node.cells)
        else:
            self._unused[node] = None
            self.num_unused += len(node.cells)


class Path:
    """One sequence's nodes, and the cells that it has been promised."""

    def __init__(self, tree: CellTree) -> None:
        self._tree = tree
        self.nodes: list[Node] = []
        self.cells: list[int] = []
        self.reserved = 0

    @property
    def tip(self) -> Node:
        return self.nodes[-1] if self.nodes else self._tree.root

    def reserve(self, count: int) -> None:
        """Makes its promise exactly this many. Raises OverloadedError, with nothing changed."""
        self._tree.reserve(count - self.reserved)
        self.reserved = count

    def take(self, count: int) -> list[int]:
        self.reserve(max(self.reserved, count))
        self.reserved -= count
        return self._tree.take(count)

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.cells += node.cells

    def follow(self, key: Hashable) -> bool:
        """Moves on to a node that is cached, which uses up as much of its promise as writing it."""
        node = self.tip.children.get(key)
        if node is not None:
            self.reserve(self.reserved - len(node.cells))
            self.append(self._tree.hold(node))
        return node is not None

    def truncate(self, length: int) -> None:
        """To at most this many cells: a block goes whole."""
        while len(self.cells) > length:
            node = self.nodes.pop()
            del self.cells[-len(node.cells) :]
            self._tree.let_go(node)
