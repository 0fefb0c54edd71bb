"""Timing competitors at equal accuracy, in as few fits as that allows.

A trial, on tall data with the first rows only, finds each peer's tolerance and the peers that may
be the fastest. The reported times then come from new processes.
"""

import contextlib
import math
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.referee import GAP
from bench.worker import LIBRARY_NAME, Competitor, Session, Timing, Variables, Worker

# From an answer to its relative gap in the cost.
type GapFunction = Callable[[Any], float]
type GapFactory = Callable[[Variables], GapFunction]

# Tolerance number i is 10 ** (-i / 2), so consecutive ones differ by about a decade of the gap.
_MIN_TOLERANCE_INDEX, _MAX_TOLERANCE_INDEX = 0, 28
_MIN_TALL_ROW_COUNT, _TRIAL_ROW_COUNT = 200_000, 50_000
_PEER_TIMEOUT_SECONDS = 90.0
# A peer's first call that takes this long is not repeated, and is reported as its later call too.
_LONG_CALL_SECONDS = 1.5
# BLAS threads, such as the referee's, busy-wait for this long after their last call.
_BLAS_SPIN_SECONDS = 0.04

# By competitor name: the seconds of its last process, less data loading and one later call.
_overhead_seconds: dict[str, float] = {}


class Result(NamedTuple):
    """Seconds for a whole new process with one call, for that call, and for a later one."""

    name: str
    process: float = math.inf
    first: float = math.inf
    later: float = math.inf
    peak_bytes: float = math.nan
    # The resident memory that the first call added.
    added_bytes: float = math.nan
    answer: Any = None


class _Trial(NamedTuple):
    # With the tolerance that the trial found.
    peer: Competitor
    seconds: float


def _search_tolerance(
    time_call: Callable[[float], Timing], compute_gap: GapFunction, tol: float, timeout: float
) -> tuple[float, Timing] | None:
    """Search from `tol` for the loosest tolerance that reaches GAP within `timeout` seconds."""
    index = round(-2 * math.log10(tol))
    lower_index, upper_index = _MIN_TOLERANCE_INDEX - 1, _MAX_TOLERANCE_INDEX + 1
    best, inexact_seconds = None, 0.0
    while upper_index - lower_index > 1:
        index = min(max(index, lower_index + 1), upper_index - 1)
        try:
            timing = time_call(tol := 10 ** (-index / 2))
        except TimeoutError:
            upper_index, index = index, index - 3
            continue
        gap = np.nan_to_num(compute_gap(timing.answer), nan=1)
        decades = math.log10(np.clip(gap / GAP, 0.01, 1e4))
        if decades > 0:
            lower_index, inexact_seconds = index, timing.seconds
        else:
            upper_index, best = index, (tol, timing)
        index += math.ceil(decades)
        # A looser tolerance would then miss GAP, or save under 15% of the time.
        if index == upper_index or inexact_seconds > 0.85 * (best[1].seconds if best else timeout):
            break
    return best


def _time_later_call(session: Session | Worker, tol: float, budget_seconds: float) -> float:
    seconds = session.time_call(tol).seconds
    if seconds > 3 * budget_seconds:
        return seconds
    return session.time_call(tol, int(np.clip(budget_seconds / seconds, 3, 200))).seconds


def _make_result(worker: Worker, name: str, first: Timing, later_seconds: float) -> Result:
    process_seconds = worker.overhead_seconds + first.seconds
    _overhead_seconds[name] = process_seconds - worker.loading_seconds - later_seconds
    memory = first.peak_bytes, first.peak_bytes - first.initial_bytes
    return Result(name, process_seconds, first.seconds, later_seconds, *memory, first.answer)


def measure_competitor(competitor: Competitor, paths: list[Path]) -> Result:
    """Time `competitor` at its `tol`, in a new process."""
    time.sleep(_BLAS_SPIN_SECONDS)
    with Worker(competitor, paths) as worker:
        first = worker.time_call(competitor.tol)
        is_long = first.seconds > _LONG_CALL_SECONDS and competitor.name != LIBRARY_NAME
        later_seconds = first.seconds if is_long else _time_later_call(worker, competitor.tol, 0.2)
    return _make_result(worker, competitor.name, first, later_seconds)


def _measure_with_search(
    peer: Competitor, paths: list[Path], compute_gap: GapFunction
) -> tuple[Competitor, Result]:
    """If the search changes the tolerance, a later call's time is reported as the first call's."""
    timings = []
    with Worker(peer, paths) as worker:

        def time_call(tol: float) -> Timing:
            timings.append(worker.time_call(tol))
            return timings[-1]

        if not (best := _search_tolerance(time_call, compute_gap, peer.tol, _PEER_TIMEOUT_SECONDS)):
            return peer, Result(peer.name)
        tol, timing = best
        is_long = timing.seconds > _LONG_CALL_SECONDS
        later_seconds = timing.seconds if is_long else _time_later_call(worker, tol, 0.2)
    first = timings[0]._replace(seconds=timing.seconds, answer=timing.answer)
    return peer._replace(tol=tol), _make_result(worker, peer.name, first, later_seconds)


@contextlib.contextmanager
def _open_session(peer: Competitor, variables: Variables) -> Iterator[Session | Worker]:
    if peer.executable == sys.executable:
        yield Session(peer, variables)
        return
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(variables, file)
        file.flush()
        with Worker(peer, [Path(file.name)]) as worker:
            yield worker


def _run_trial(
    peer: Competitor, variables: Variables, compute_gap: GapFunction | None, timeout: float
) -> _Trial | None:
    """Return None if `peer` does not reach GAP within `timeout` seconds."""
    with _open_session(peer, variables) as session:
        # An untimed call runs the peer's lazy imports.
        start = time.perf_counter()
        timing, tol = session.time_call(peer.tol if compute_gap is None else 0.1), peer.tol
        call_timeout = timeout + time.perf_counter() - start - timing.seconds
        if compute_gap is not None:
            best = _search_tolerance(
                lambda tol: session.time_call(tol, 1, call_timeout), compute_gap, tol, timeout
            )
            if best is None:
                return None
            tol, timing = best
        seconds = timing.seconds
        if seconds <= 0.2:
            time.sleep(_BLAS_SPIN_SECONDS)
            seconds = min(seconds, _time_later_call(session, tol, 0.02))
    return _Trial(peer._replace(tol=tol), seconds)


def _take_first_rows(variables: Variables) -> Variables:
    row_count = len(variables["y"])
    return {
        name: value[:_TRIAL_ROW_COUNT] if getattr(value, "shape", ())[:1] == (row_count,) else value
        for name, value in variables.items()
    }


def measure_peers(
    peers: list[Competitor],
    variables: Variables,
    paths: list[Path],
    make_gap_function: GapFactory | None,
    compute_gap: GapFunction | None,
    process_count: int,
) -> list[Result]:
    """Return the results of the peers that may be the fastest, in a later call or a process."""
    is_tall = len(variables["y"]) >= _MIN_TALL_ROW_COUNT and hasattr(variables["X"], "shape")
    trials, has_tolerances = [_Trial(peer, 1.0) for peer in peers], compute_gap is None
    if len(peers) > 1:
        sample = _take_first_rows(variables) if is_tall else variables
        sample_gap = make_gap_function(sample) if make_gap_function and is_tall else compute_gap
        has_tolerances |= not is_tall
        trials = []
        for peer in peers:
            timeouts = (1.5 * trial.seconds + 0.05 for trial in trials)
            timeout = min(timeouts, default=_PEER_TIMEOUT_SECONDS)
            trials += filter(None, [_run_trial(peer, sample, sample_gap, timeout)])

    results: list[Result] = []
    # The first three describe the peer with the fastest trial: the seconds of that trial, the ratio
    # of its later call to them, and its overhead. They predict the other peers' process times.
    best_trial_seconds, trial_ratio, best_overhead = None, math.inf, 0.0
    min_process_seconds = math.inf
    for peer, seconds in sorted(trials, key=lambda trial: trial.seconds):
        if peer.has_slow_setup and not is_tall and len(peers) > 1:
            results.append(Result(peer.name, later=seconds))
            continue
        if best_trial_seconds:
            estimate = seconds * trial_ratio + _overhead_seconds.get(peer.name, 0.7 * best_overhead)
            is_close = seconds < (1.1 if is_tall else trial_ratio / 1.2) * best_trial_seconds
            if estimate > 0.95 * min_process_seconds and not is_close:
                continue
        if has_tolerances:
            result = measure_competitor(peer, paths)
        else:
            peer, result = _measure_with_search(peer, paths, compute_gap)
        if result.later < math.inf:
            results += [
                result,
                *(measure_competitor(peer, paths) for _ in range(process_count - 1)),
            ]
            overhead = _overhead_seconds[peer.name]
            if not best_trial_seconds:
                best_trial_seconds, best_overhead = seconds, overhead
                trial_ratio = result.later / seconds
            min_process_seconds = min(min_process_seconds, result.later + overhead)
    return results
