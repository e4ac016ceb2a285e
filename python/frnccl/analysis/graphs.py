"""Walks over directed graphs, without recursion: a chain of waits can be as long as the job is large."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> dict[Node, Sequence[Node]]:
    """The part of a graph that `starts` lead to."""
    graph: dict[Node, Sequence[Node]] = {}
    queue = list(starts)
    while queue:
        if (node := queue.pop()) not in graph:
            graph[node] = found = list(successors(node))
            queue += found
    return graph


def dead_ends(graph: Mapping[Node, Sequence[Node]]) -> Iterator[list[Node]]:
    """The strongly connected components that have no way out. A node with no successors is one."""
    predecessors = defaultdict(list)
    for node, successors in graph.items():
        for successor in successors:
            predecessors[successor].append(node)

    # Kosaraju's order: of the nodes that are left, the last that a backward search finishes lies in a dead end.
    # All that leads to a dead end is then dropped.
    dropped: set[Node] = set()
    for node in reversed(_finishing_order(graph, predecessors)):
        if node not in dropped:
            yield list(reachable([node], graph.__getitem__))
            queue = [node]
            while queue:
                if (earlier := queue.pop()) not in dropped:
                    dropped.add(earlier)
                    queue += predecessors[earlier]


def _finishing_order(nodes: Iterable[Node], successors: Mapping[Node, Sequence[Node]]) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    for start in nodes:
        if start in seen:
            continue
        seen.add(start)
        path = [(start, iter(successors[start]))]
        while path:
            for node in path[-1][1]:
                if node not in seen:
                    seen.add(node)
                    path.append((node, iter(successors[node])))
                    break
            else:
                order.append(path.pop()[0])
    return order
