"""Links detections over time, as DeepSORT does: a Kalman filter a track, and optimal assignment.

Detections are far apart in time, so the filter also measures each vehicle's optical flow. It
hardly trusts an edge that may be hidden, so a vehicle keeps its size and speed behind another.
"""

import numpy as np
from scipy.optimize import linear_sum_assignment

from carjax.models.boxes import area, intersection_area
from carjax.video.observations import Observation

# These were chosen on the tuning clips of `benchmarks/video.py`. The first two lines are standard
# deviations, in units of a vehicle's longer side and of seconds.
EDGE_NOISE, HIDDEN_EDGE_NOISE, FLOW_NOISE, UNKNOWN_SPEED = 0.06, 0.6, 0.25, 3.0
ACCELERATION, GROWTH = 0.5, 0.3
DEGREES_OF_FREEDOM = 30  # Of a Student's t, which forgives one bad box more than a Gaussian.
COLOR_COST, NEW_TRACK_COST, MAX_COST = 22.0, 4.0, 21.0
COLOR_DECAY = 0.7  # Of the moving average of a track's colors.
LOST_SECONDS = 3.5
LEAST_IN_FRAME = 0.05  # A track with less of its box in the frame has left.

# The state is the center, the size and the center's velocity, each in x and y. What is measured
# is x1, y1, x2, y2 and that velocity.
MEASURE: np.ndarray = np.kron([[1, -0.5, 0], [1, 0.5, 0], [0, 0, 1]], np.eye(2))


class Track:
    """A Kalman filter for one vehicle's whole box, hidden parts included, and its colors."""

    def __init__(self, first: Observation) -> None:
        self.unseen = 0.0  # Seconds since its last observation.
        self._hits, self._time, self._side = 1, first.time, first.side
        self._colors = first.colors * first.clearness
        values, variances = self._measurement(first)
        to_state = np.linalg.inv(MEASURE)
        self._mean, self._covariance = to_state @ values, to_state * variances @ to_state.T

    @property
    def box(self) -> np.ndarray:
        return (MEASURE @ self._mean)[:4]

    def predict(self, time: float) -> None:
        """Moves the track on to `time`, at a constant velocity."""
        step, self._time = time - self._time, time
        self.unseen += step
        motion = np.kron([[1, 0, step], [0, 1, 0], [0, 0, 1]], np.eye(2))
        drift = np.array([[step**3 / 3, 0, step**2 / 2], [0, 0, 0], [step**2 / 2, 0, step]])
        noise = ACCELERATION**2 * drift + np.diag([0, GROWTH**2 * step, 0])
        self._mean = motion @ self._mean
        self._covariance = motion @ self._covariance @ motion.T
        self._covariance += np.kron(noise, np.eye(2)) * self._side**2

    def cost(self, seen: Observation) -> float:
        """Returns how unlikely it is that this is the track's vehicle, by motion and by color."""
        residual, covariance = self._innovation(seen)
        mahalanobis = residual @ np.linalg.solve(covariance, residual)
        motion = DEGREES_OF_FREEDOM * np.log1p(mahalanobis / DEGREES_OF_FREEDOM)
        # A track that has long been hidden fits anything nearby, and pays for that here.
        spread = np.log(np.diag(self._covariance)[:2] / (EDGE_NOISE * self._side) ** 2).mean()
        overlap = seen.colors @ self._colors / max(np.linalg.norm(self._colors), 1e-9)
        hellinger = np.sqrt(max(1 - overlap, 0))
        # An old track is preferred, so that a stray box does not take its vehicle over.
        return motion + spread + COLOR_COST * hellinger + NEW_TRACK_COST / self._hits

    def update(self, seen: Observation) -> None:
        residual, covariance = self._innovation(seen)
        gain = np.linalg.solve(covariance, MEASURE @ self._covariance).T
        self._mean = self._mean + gain @ residual
        self._covariance = self._covariance - gain @ MEASURE @ self._covariance
        self._side = max(*self._mean[2:4], seen.side)
        self._colors = COLOR_DECAY * self._colors + seen.colors * seen.clearness
        self.unseen, self._hits = 0, self._hits + 1

    def _innovation(self, seen: Observation) -> tuple[np.ndarray, np.ndarray]:
        values, variances = self._measurement(seen)
        covariance = MEASURE @ self._covariance @ MEASURE.T + np.diag(variances)
        return values - MEASURE @ self._mean, covariance

    def _measurement(self, seen: Observation) -> tuple[np.ndarray, np.ndarray]:
        edges = np.where(seen.hidden_edges, HIDDEN_EDGE_NOISE, EDGE_NOISE)
        speeds = np.where(np.isnan(seen.velocity), UNKNOWN_SPEED, FLOW_NOISE)
        values = np.concatenate([seen.box, np.nan_to_num(seen.velocity)])
        return values, (np.concatenate([edges, speeds]) * self._side) ** 2


class Tracker:
    def __init__(self) -> None:
        self._tracks: list[Track] = []

    def advance(self, time: float, frame_size: tuple[int, int]) -> list[Track]:
        """Moves the tracks on to a frame. Removes and returns those that have left or are lost."""
        frame, ended = np.array([0, 0, *frame_size]), []
        for track in self._tracks:
            track.predict(time)
            in_frame = intersection_area(track.box, frame) / max(area(track.box), 1)
            if track.unseen > LOST_SECONDS or in_frame < LEAST_IN_FRAME:
                ended.append(track)
        self._tracks = [track for track in self._tracks if track not in ended]
        return ended

    def assign(self, observations: list[Observation]) -> list[Track]:
        """Returns the track, old or new, of each of that frame's observations."""
        costs = np.array([[t.cost(seen) for t in self._tracks] for seen in observations])
        costs = costs.reshape(len(observations), len(self._tracks)).clip(max=MAX_COST)
        matches = {
            row: self._tracks[column]
            for row, column in zip(*linear_sum_assignment(costs), strict=True)
            if costs[row, column] < MAX_COST
        }
        for row, seen in enumerate(observations):
            if row in matches:
                matches[row].update(seen)
            else:
                matches[row] = Track(seen)
                self._tracks.append(matches[row])
        return [matches[row] for row in range(len(observations))]
