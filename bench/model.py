"""What a benchmark is made of: cases, which measure, and rows, which judge."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from bench.rig import Rig

Figures = Mapping[str, float | list[float]]
Side = Callable[["Rig"], Figures]


class Missing(Exception):
    """A program that the measurement needs is not installed."""


class Wrong(Exception):
    """The output was not right, so its figures do not count."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Wrong(f"{what}: found {str(found)[:200]}, not {str(wanted)[:200]}")


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so the result is a value that was seen."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def spread(seconds: Sequence[float]) -> dict[str, float]:
    return {"p50": percentile(seconds, 50) * 1000, "p99": percentile(seconds, 99) * 1000}


class Row(NamedTuple):
    work: str
    figure: str
    unit: str  # More is better if it ends in "/s". Else less is.
    peer: str | None = None  # One of the case's peers, or else the label of another of monitord's figures.
    peer_figure: str | None = None  # If it is not `figure`.
    times: float | None = None  # The target, as how many times better than the peer.
    at_most: float | None = None  # The target, in `unit`.
    only_on: str | None = None  # The back end that the target is for, if not both.


class Case(NamedTuple):
    """Each side is called with a fresh rig, once for each run. The docstring of `ours` states the method."""

    name: str
    ours: Side
    rows: Sequence[Row]
    peers: Mapping[str, Side] = {}
    slow_setup: bool = False  # Each side is called once, and returns `rig.runs` samples of each figure.
    each_backend: bool = True  # If not, only on the first: it takes long, or the back end plays no part.


class Plan(NamedTuple):
    backends: Sequence[str]
    runs: int
    quick: bool
    folder: str  # For inputs that the whole run shares, and for each rig.

    def size(self, full: int) -> int:
        return max(full // 20, 1) if self.quick else full
