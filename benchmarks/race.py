"""Times contenders in turns, so that a busy moment on the machine falls on all of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# Thread pools keep spinning for a moment after their work, at the next contender's cost.
SETTLING_SECONDS = 0.2


@dataclass(frozen=True)
class Race:
    """The first contender is carjax. Each returns its finished result, as an array."""

    title: str
    items: int
    contenders: dict[str, Callable[[], Any]]
    # On the relative distance between carjax's result and a peer's: one for all, or by peer.
    tolerance: float | dict[str, float]
    # Times each call straight after an untimed one, as in a long run of steps or photos.
    back_to_back: bool = False

    def run(self, rounds: int) -> list[str]:
        """A row of a Markdown table for each peer."""
        ours, *peers = self.contenders
        results = {name: np.asarray(work(), float) for name, work in self.contenders.items()}
        gaps = {peer: _distance(results[ours], results[peer]) for peer in peers}
        most = self.tolerance
        most = most if isinstance(most, dict) else dict.fromkeys(peers, most)
        if not all(gaps[peer] <= most[peer] for peer in peers):
            raise AssertionError(f"{self.title}: the results disagree, by {gaps}.")
        works = self.contenders.values()
        turns = [[_seconds(work, self.back_to_back) for work in works] for _ in range(rounds)]
        seconds = dict(zip(self.contenders, np.transpose(turns), strict=True))
        rates = {name: self.items / np.median(times) for name, times in seconds.items()}
        rows = []
        for peer in peers:
            low, middle, high = np.quantile(seconds[peer] / seconds[ours], [0, 0.5, 1])
            cells = [self.title, f"{ours}: {rates[ours]:.3g}", f"{peer}: {rates[peer]:.3g}"]
            cells += [f"{middle:.2f} ({low:.2f} to {high:.2f})", f"{gaps[peer]:.0e}"]
            rows.append(f"| {' | '.join(cells)} |")
        return rows


def _seconds(work: Callable[[], Any], back_to_back: bool) -> float:
    time.sleep(SETTLING_SECONDS)
    if back_to_back:
        work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
