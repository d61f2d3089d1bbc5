"""The KV cache's allocator. Sequences are paths in one prefix tree, and share a prefix's cells."""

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
    """Identifies its content among its siblings, as a token id does. None if it can't be shared."""
    cells: Sequence[int]
    next_position: int
    children: dict[Hashable, "Node"] = field(default_factory=dict[Hashable, "Node"])
    users: int = 0


class CellTree:
    """The prefix tree and the free list. Not thread-safe.

    A cell is free, live (in a sequence), unused (cached, and evictable), or taken by a pass that is
    writing it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = Node(None, "root", (), 0)
        self._free = list(range(capacity - 1, -1, -1))
        # The eviction order: oldest first, and each node after all its children.
        self._unused: OrderedDict[Node, None] = OrderedDict()
        self.num_unused = 0
        self.num_live = 0
        self.num_reserved = 0
        """How many of the free and unused cells are reserved for sequences."""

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
        """Takes reserved cells for a pass to write, evicting unused prefixes if need be."""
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
        """Adds and holds a node for cells just written. If an equal node exists, that is held
        instead and the cells are freed.
        """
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
        """Adds a user to the node. Its parent must be held already."""
        if not node.users:
            del self._unused[node]
            self.num_unused -= len(node.cells)
            self.num_live += len(node.cells)
        node.users += 1
        return node

    def release(self, node: Node) -> None:
        """Removes a user from the node. A path's nodes must be released from last to first."""
        node.users -= 1
        if node.users:
            return
        self.num_live -= len(node.cells)
        if node.key is None:
            self.put_back(node.cells)
        else:
            self._unused[node] = None
            self.num_unused += len(node.cells)


class CellPath:
    """One sequence's nodes, and how many more cells are reserved for it."""

    def __init__(self, tree: CellTree) -> None:
        self._tree = tree
        self.nodes: list[Node] = []
        self.cells: list[int] = []
        self.reserved = 0

    @property
    def tip(self) -> Node:
        return self.nodes[-1] if self.nodes else self._tree.root

    def reserve(self, count: int) -> None:
        """Sets the reservation to this many cells. Raises OverloadedError, with nothing changed."""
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
        """Appends the cached child with this key, and says whether there was one.

        A cached cell counts against the sequence's reservation, as a new one does.
        """
        node = self.tip.children.get(key)
        if node is not None:
            self.reserve(self.reserved - len(node.cells))
            self.append(self._tree.hold(node))
        return node is not None

    def truncate(self, length: int) -> None:
        """Keeps at most this many cells. A bidirectional block is dropped whole."""
        while len(self.cells) > length:
            node = self.nodes.pop()
            del self.cells[-len(node.cells) :]
            self._tree.release(node)
