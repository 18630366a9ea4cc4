# Compiled by mypyc.
"""The cap during one spell of overload, which follows Little's law. Times are in seconds.

Work that does not queue keeps its throughput times its latency in flight, and the cap allows
somewhat more. Throughput is measured in every round. Latency is measured now and then by a probe,
which lowers the cap until nothing queues.

The first probe is a trial. A service that keeps getting slower looks just like one with a growing
queue, but only the second is quick again once it has little to do.

Other processes may queue at the same service. If each probed alone, it would take the others' queue
for the service's own latency, and all the caps would climb without end. So they probe together, by
the time of day, and each for the same number of round trips.
"""

from __future__ import annotations

from collections import OrderedDict
from math import ceil, inf, log2, sqrt
from typing import Final, final

from tidegate.concurrency.onset import Overload

_HEADROOM: Final = 1.5
_PROBE_SHARE: Final = 0.6
_NEGLIGIBLE: Final = 0.004
"""A shorter latency is taken to be this, as no wait of that size is worth a refusal."""
_SHORTEST_HORIZON: Final = 0.75
_SHORTEST_ROUND: Final = 0.15
_SAMPLES: Final = 20
_FEWEST_SAMPLES: Final = 6
_TRIPS_IN_A_PROBE: Final = 3
_BETWEEN_PROBES: Final = 4
_TRIPS_BETWEEN_PROBES: Final = 20
_PORTIONS: Final = 3
_CALM_ROUNDS: Final = 6
_LONGEST_TRIAL: Final = 10
_STRAGGLING: Final = 1.0
"""Other processes may begin their trials later, so their queue can outlast this one's."""


@final
class Cap:
    def __init__(self, overload: Overload, now: float, on_trial: bool, time_of_day: float) -> None:
        self.is_needed = True
        self.on_trial = on_trial
        """While it is, work that finds no room waits, and none is refused."""
        self.throughput, self._latency = overload.throughput, overload.latency
        self._overload = overload
        self._trial_ends = now + _LONGEST_TRIAL
        self._has_failed = False
        """Whether the trial has found work still slow, and is trying again."""
        self._clock_offset, self._last_arrival = time_of_day - now, time_of_day
        self._quickest: float = inf
        """The lowest latency that a probe has found."""
        self._horizon = overload.reached
        """Work that lasts longer, such as a stream, stops counting."""
        self._counted: OrderedDict[object, tuple[float, bool]] = OrderedDict()
        """Oldest first, each with its start and whether the probe is timing it."""
        self._drained = now + 2 * overload.excess / overload.throughput
        """Until then, the queue that has built up would spoil a probe."""
        self._last_full = self._round_began = now
        self._arrived = self._admitted = self._ended = self._calm = 0
        self._probe_room = self._to_time = self._being_timed = 0
        self._probed = self._is_settling = self._has_timed = False
        self._marginal: float = inf
        """The lowest priority that was served in the last round."""
        self._lowest: float = inf
        self._timings: list[float] = []
        self._start_probe(overload.reached / 4)

    def size(self) -> int:
        # The root gives a small cap more headroom, which evens out processes that share a queue.
        unqueued = self.throughput * self._latency
        return max(round(_HEADROOM * unqueued + sqrt(unqueued)), 1)

    def portion(self) -> int:
        """Return how much work may start at once on an event loop."""
        return max(int(self._room() / _PORTIONS), 1)

    def spacing(self) -> float:
        """Return the time between two starts, if all the room were used evenly."""
        return self._latency / self._room()

    def grace(self, priority: int) -> float:
        """Return how long work may wait for room, even if it has no patience of its own."""
        usual = self._latency / 2 + 2 / self.throughput
        return 3 * usual if priority > self._marginal else usual

    def note_line(self, waiting: int, now: float) -> None:
        if waiting:
            self._last_full = now
        self.is_needed &= now - max(self._last_full, self._drained) <= 4 * self._horizon

    def note_arrival(self, now: float) -> None:
        seconds = now - self._round_began
        if seconds > max(_SHORTEST_ROUND, 2 * self._latency) and self._admitted >= _SAMPLES:
            if not self.on_trial:
                self._end_round(seconds)
            self._arrived = self._admitted = self._ended = 0
            self._round_began, self._probed = now, self._to_time > 0
        self._arrived += 1
        self._probe_if_due(now + self._clock_offset)

    def take(self, work: object, priority: int, in_flight: int, now: float) -> bool:
        counted = self._counted
        if self.on_trial and now >= self._trial_ends:
            if self._has_failed:
                self.is_needed = False
            else:
                self.on_trial = False
        if in_flight - len(counted) <= self._overload.usual_pile:
            self._drained = min(self._drained, now)
        # A trial is over sooner if it adds nothing to the queue that it is waiting out.
        if now >= self._drained or not self.on_trial:
            while counted and now - counted[oldest := next(iter(counted))][0] > self._horizon:
                self.free(oldest, now)
        if len(counted) >= self._room():
            self._last_full = now
            return False
        self._lowest = min(self._lowest, float(priority))
        is_timed = False
        if self._to_time and now >= self._drained:
            self._to_time -= 1
            # Higher priorities come first, and may not be typical. But they may also fill the room.
            is_late = self._to_time < max(_SAMPLES // 2, self._probe_room)
            is_timed = priority <= self._marginal or is_late
        counted[work] = now, is_timed
        self._admitted += 1
        self._being_timed += int(is_timed)
        return True

    def free(self, work: object, now: float) -> None:
        if work not in self._counted:
            return
        began, is_timed = self._counted.pop(work)
        self._ended += 1
        if is_timed:
            self._timings.append(min(now - began, self._horizon))
            self._being_timed -= 1
            samples = len(self._timings) + self._being_timed + self._to_time
            too_many = max(4, self._overload.slow_share * samples)
            if self.on_trial and self._timings.count(self._horizon) >= too_many:
                self.is_needed, self._has_failed = now < self._drained + _STRAGGLING, True
                self._counted.clear()
                self._start_probe(self._overload.reached / 4)
            elif samples == len(self._timings):
                self._end_probe(self._timings)

    def _room(self) -> int:
        # Where work shares its cores, a cap that is still far too high would slow the last samples.
        is_probing = self._to_time > 0 or (self._is_settling and self._being_timed > 0)
        return self._probe_room if is_probing else self.size()

    def _probe_if_due(self, time_of_day: float) -> None:
        # With powers of two, a process that probes seldom does so along with the others.
        period = 2 ** ceil(log2(max(_BETWEEN_PROBES, _TRIPS_BETWEEN_PROBES * self._latency)))
        before, self._last_arrival = self._last_arrival, time_of_day
        if before // period != time_of_day // period and not (self._being_timed or self._to_time):
            # As much work as once ran without a queue is ample, however slow it has become since.
            ample = self._quickest * max(self._overload.throughput / self.throughput, 1)
            self._start_probe(min(self._latency, ample) * _PROBE_SHARE)

    def _start_probe(self, seconds: float) -> None:
        """Time some work, with room for only so many seconds of it."""
        self._probe_room = max(round(self.throughput * seconds), 1)
        if self._has_timed:
            self._to_time = max(_FEWEST_SAMPLES, _TRIPS_IN_A_PROBE * self._probe_room)
        else:  # a trial that is tried again must not pass by luck
            self._to_time = max(3 * _SAMPLES if self._has_failed else _SAMPLES, self._probe_room)
        self._timings, self._being_timed, self._probed = [], 0, True

    def _end_probe(self, timings: list[float]) -> None:
        mean = sum(timings) / len(timings)
        error = sqrt(sum([(each - mean) ** 2 for each in timings])) / len(timings)
        found = max(mean + error / 2, _NEGLIGIBLE)  # too low a figure does more harm
        if self._is_settling:  # less room cannot be slower, but for the work of other processes
            found = min(found, self._latency + 2 * error)
        is_alike = abs(found - self._latency) < max(3 * error, min(found, self._latency) / 2)
        self._quickest = min(self._quickest, found)
        is_falling = self._is_settling and found < self._latency * _PROBE_SHARE
        if not self._has_timed:  # the first probe had ample room, and so may have queued
            self._has_timed, self.on_trial, self._latency = True, False, found
            self._start_probe(found * _PROBE_SHARE / 2)
        elif is_falling or self._probe_room > max(0.9 * self.throughput * found, 1):
            self._latency = found  # which may still hold some queueing
            self._start_probe(found * _PROBE_SHARE)
        elif is_alike and not self._is_settling:
            self._latency += (found - self._latency) / 3
        else:
            self.throughput = min(self.throughput, self.size() / found)
            self._latency = found
        self._is_settling = self._to_time > 0
        self._horizon = max(_SHORTEST_HORIZON, 5 * self._latency, self._horizon / 2)

    def _end_round(self, seconds: float) -> None:
        # A probe crowds lower priorities out.
        self._marginal = min(self._lowest, self._marginal if self._probed else inf)
        self._lowest = inf
        if self._admitted > 0.95 * self._arrived:
            self._calm += 1
        elif not self._probed:
            self._calm = max(self._calm - 2, 0)
        self.is_needed &= self._calm < _CALM_ROUNDS
        change = max(self._ended, 1) / seconds / self.throughput
        if change > 1.25:
            self.throughput *= change
        elif not (self._probed or self._calm):  # only then does the round show what can be done
            self.throughput *= (2 + change) / 3
