"""Benchmark rows, and the table of jaxlogreg's times beside the fastest peer's."""

import compileall
import contextlib
import math
import pickle
import platform
import re
import time
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from bench.cases import Case
from bench.interpreters import get_interpreter, get_skip_reason
from bench.referee import GAP
from bench.timing import GapFactory, GapFunction, Result, measure_competitor, measure_peers
from bench.worker import LIBRARY_NAME, REPOSITORY_ROOT, Competitor, Variables, load_variables
from jaxlogreg.backends.threads import N_THREADS
from jaxlogreg.formatting import format_seconds

_PACKAGES = "jax", "numpy", "scikit-learn", "skglm", "statsmodels"
# The fields of Result, with their column titles.
_METRIC_TITLES = {"process": "New process", "first": "First call", "later": "Later call"}

# By metric: another competitor's seconds divided by jaxlogreg's.
type Speedups = dict[str, float]


class Target(NamedTuple):
    """Speed-ups over the fastest peer. A new process and a later call must also not be slower."""

    metric: Literal["process", "first", "later"] = "later"
    floor: float = 1
    aim: float | None = None
    # The limit on jaxlogreg's peak resident memory; "peer" means that of the fastest peer.
    max_bytes: float | Literal["peer"] = math.inf


class Row(NamedTuple):
    """Without `make_gap_function`, tolerances are fixed and answers that are arrays must agree."""

    operation: str
    case: Case
    subject: Competitor
    peers: list[Competitor]
    make_variables: Callable[[Any, Any], Variables] | None = None
    make_gap_function: GapFactory | None = None
    target: Target = Target()
    # Every call of a command is a new process.
    is_command: bool = False

    @property
    def name(self) -> str:
        return f"{self.operation}, {self.case.name}"


class Options(NamedTuple):
    # For data and the peers' results. Files that exist are reused.
    cache_directory: Path
    row_pattern: str = ""
    peer_pattern: str = ""
    scale: float = 1.0
    use_neighbours: bool = False
    # Another checkout of jaxlogreg, which is timed on each row in alternation with this one.
    baseline: Path | None = None
    # Processes for each competitor, of which the fastest counts; None means one or two.
    process_count: int | None = None


class _Measurements(NamedTuple):
    subject: list[Result]
    baseline: list[Result]
    peers: list[Result]
    # Wrong answers, and the competitors that did not run.
    notes: list[str]


def describe_machine() -> str:
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    python = platform.python_version()
    return f"{N_THREADS} {platform.machine()} cores, Python {python}, {', '.join(versions)}"


def _select_peers(row: Row, pattern: str) -> tuple[list[Competitor], list[str]]:
    """Return the peers that match `pattern` and can run, and a note for each that cannot."""
    peers, notes = [], []
    for peer in (peer for peer in row.peers if re.search(pattern, peer.name)):
        if (package := peer.external_package) and (reason := get_skip_reason(package)):
            notes.append(f"{package} skipped: {reason}")
        elif peer.executable is None:
            peers.append(peer._replace(executable=get_interpreter(package)))
        else:
            peers.append(peer)
    return peers, list(dict.fromkeys(notes))


def _measure_row(row: Row, options: Options) -> _Measurements:
    paths = [row.case.write_data(options.cache_directory), options.cache_directory / "variables"]
    variables = load_variables(paths[:1])
    row_variables = row.make_variables(variables["X"], variables["y"]) if row.make_variables else {}
    paths[1].write_bytes(pickle.dumps(row_variables))
    variables |= row_variables
    # The time of one short process is noisy.
    is_short = row.target.metric == "process" and row.case.n_rows < 100_000
    process_count = options.process_count or (2 if is_short else 1)
    peers, notes = _select_peers(row, options.peer_pattern)

    subject_results, baseline_results = [], []
    baseline = options.baseline and row.subject._replace(checkout=str(options.baseline))
    for _ in range(process_count):
        subject_results.append(measure_competitor(row.subject, paths))
        if baseline:
            try:
                baseline_results.append(measure_competitor(baseline, paths))
            except RuntimeError:
                # An older checkout may lack what the row calls.
                notes.append("the baseline raised an error")
                baseline = None

    compute_gap = row.make_gap_function(variables) if row.make_gap_function else None
    cache_key = " ".join(["peers", row.name, *(peer.name for peer in peers)])
    cache_path = options.cache_directory / re.sub(r"[^\w.]+", "-", cache_key)
    if not cache_path.exists():
        results = measure_peers(
            peers, variables, paths, row.make_gap_function, compute_gap, process_count
        )
        cache_path.write_bytes(pickle.dumps(results))
    peer_results = pickle.loads(cache_path.read_bytes())
    if peers and not peer_results:
        notes.append("no peer reaches the gap")
    notes += _check_answer(subject_results[0].answer, peer_results, compute_gap)
    results = [subject_results, baseline_results, peer_results]
    if row.is_command:
        results = [
            [result._replace(first=result.process, later=result.process) for result in group]
            for group in results
        ]
    return _Measurements(*results, notes)


def _check_answer(answer: Any, peers: list[Result], compute_gap: GapFunction | None) -> list[str]:
    if compute_gap is not None:
        return [] if (gap := compute_gap(answer)) <= GAP else [f"WRONG: a gap of {gap:.1e}"]
    return [
        f"WRONG: differs from {peer.name}"
        for peer in peers[:1]
        if isinstance(answer, np.ndarray)
        and not np.allclose(answer, peer.answer, 0, 1e-3 * np.abs(answer).max())
    ]


def _get_min_seconds(results: list[Result], metric: str) -> float:
    return min((getattr(result, metric) for result in results), default=math.inf)


def _compute_speedups(subject: list[Result], others: list[Result]) -> Speedups:
    return {
        metric: seconds / _get_min_seconds(subject, metric)
        for metric in _METRIC_TITLES
        if (seconds := _get_min_seconds(others, metric)) < math.inf
    }


def _format_speedup(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2 if ratio >= 0.1 else 3}f}×"


def _check_target(target: Target, speedups: Speedups) -> list[str]:
    floors = dict.fromkeys(("process", "later"), min(1, target.floor))
    notes = [
        f"{_METRIC_TITLES[metric].lower()} BELOW {floor}×"
        for metric, floor in (floors | {target.metric: target.floor}).items()
        if speedups.get(metric, math.inf) < floor
    ]
    if target.aim and target.floor <= speedups.get(target.metric, 0) < target.aim:
        notes.append(f"{_METRIC_TITLES[target.metric].lower()} below the aim, {target.aim}×")
    return notes


def _run_row(row: Row, options: Options) -> tuple[list[str], Speedups, Speedups]:
    """Return the row's fields, and its speed-ups over the peers and over the baseline."""
    subject, baseline, peers, notes = _measure_row(row, options)
    speedups = _compute_speedups(subject, peers)
    baseline_speedups = _compute_speedups(subject, baseline)
    fields = [row.name]
    for metric in _METRIC_TITLES:
        suffix = f", {_format_speedup(speedups[metric])}" if metric in speedups else ""
        fields.append(format_seconds(_get_min_seconds(subject, metric)) + suffix)
    peer = min(peers, key=lambda result: result.later, default=Result(""))
    fields.append(f"{format_seconds(peer.later)} {peer.name}" if peers else "none")
    if options.baseline:
        fields.append("; ".join(map(_format_speedup, baseline_speedups.values())))
    memory = f"{subject[0].peak_bytes / 1e6:,.0f} (+{subject[0].added_bytes / 1e6:,.0f})"
    fields.append(memory + (f"; {peer.peak_bytes / 1e6:,.0f}" if peer.peak_bytes > 0 else ""))
    notes += _check_target(row.target, speedups)
    max_bytes = peer.peak_bytes if row.target.max_bytes == "peer" else row.target.max_bytes
    if subject[0].peak_bytes > max_bytes:
        notes.append(f"memory OVER {max_bytes / 1e6:,.0f} MB")
    return [*fields, "; ".join(notes)], speedups, baseline_speedups


def _print_means(reference: str, speedups_by_row: dict[str, Speedups]) -> None:
    for metric, title in _METRIC_TITLES.items():
        ratios = sorted(
            (speedups[metric], name)
            for name, speedups in speedups_by_row.items()
            if metric in speedups
        )
        if len(ratios) > 1:
            mean = _format_speedup(np.exp(np.mean([np.log(ratio) for ratio, _ in ratios])))
            lowest = "; ".join(f"{_format_speedup(ratio)} {name}" for ratio, name in ratios[:3])
            print(
                f"{title}, beside {reference}: geometric mean {mean} over {len(ratios)} rows. "
                f"Lowest: {lowest}"
            )


def run_rows(rows: list[Row], options: Options) -> bool:
    """Print each row when it ends. Return whether all rows ran and gave correct answers."""
    # Otherwise the first process would pay for writing a checkout's bytecode.
    for checkout in filter(None, (REPOSITORY_ROOT, options.baseline)):
        compileall.compile_dir(checkout / LIBRARY_NAME, quiet=2)
    titles = ["Work", *_METRIC_TITLES.values(), "Fastest peer"]
    titles += ["Over the baseline: process; first; later"] * bool(options.baseline)
    titles += ["Peak MB (call's); peer's", "Notes"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    peer_speedups, baseline_speedups, is_correct, start = {}, {}, True, time.perf_counter()
    for row in (row for row in rows if re.search(options.row_pattern, row.name)):
        case = row.case.make_neighbour() if options.use_neighbours else row.case
        row = row._replace(case=case.scale_rows(options.scale))
        try:
            fields, peer_speedups[row.name], baseline_speedups[row.name] = _run_row(row, options)
        except Exception:
            # One row's failure does not stop the others.
            traceback.print_exc(-3)
            fields = [row.name, *[""] * (len(titles) - 2), "FAILED"]
        is_correct &= not re.search("WRONG|FAILED", fields[-1])
        print(f"| {' | '.join(fields)} |", flush=True)
    print()
    _print_means("the peers", peer_speedups)
    _print_means("the baseline", baseline_speedups)
    print(f"Measured in {time.perf_counter() - start:.0f} s.")
    return is_correct
