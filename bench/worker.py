"""A competitor, and a new process to time it in.

That process loads this module, so it imports only what a user's script would. It may run on an
older Python than jaxlogreg requires.
"""

import ast
import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

LIBRARY_NAME = "jaxlogreg"
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
_PROC_DIRECTORY = Path("/proc/self")
_EXCLUDED_VARIABLES = (
    # A kernel that is forced on OpenBLAS slows the peers.
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    # A cache would hide compilation time.
    "JAX_COMPILATION_CACHE_DIR",
    # An installed package has its bytecode, so a checkout may keep its own.
    "PYTHONDONTWRITEBYTECODE",
)

Variables = dict[str, Any]


class Competitor(NamedTuple):
    """Source text, as for `timeit`. If `call` ends in an expression, that is its answer.

    It sees X, y, `tol`, `np`, `get_params` and its row's variables. `setup` holds the imports.
    """

    name: str
    setup: str
    call: str
    # The start of the tolerance search; in a row with no referee, the fixed tolerance.
    tol: float = 1e-4
    # Whether `setup` compiles for many seconds, so that its new process is never the fastest.
    has_slow_setup: bool = False
    # The package in `bench.interpreters` that it needs.
    external_package: str | None = None
    # The Python that runs `setup` and `call`; None means that of `external_package`.
    executable: str | None = sys.executable
    # The checkout from which `jaxlogreg` is imported.
    checkout: str = str(REPOSITORY_ROOT)


class ExternalTiming(NamedTuple):
    """The value of a call whose work ran in a subprocess that timed itself."""

    answer: Any
    seconds: float


class Timing(NamedTuple):
    seconds: float
    answer: Any
    # Resident memory before the call, and its maximum during the call.
    initial_bytes: float
    peak_bytes: float


def make_subject(call: str, setup: str = "") -> Competitor:
    """Return jaxlogreg as a competitor. Its names load lazily, so `setup` uses those of `call`."""
    names = dict.fromkeys(re.findall(r"\bjlr(?:\.\w+)+", call))
    setup = "\n".join(["import jaxlogreg as jlr", *names, setup])
    return Competitor(LIBRARY_NAME, setup, call, 1e-8)


def get_params(model: Any) -> np.ndarray:
    """Return a scikit-learn estimator's coefficients, with the intercept first."""
    params = np.column_stack([np.ravel(model.intercept_), np.atleast_2d(model.coef_)]).astype(float)
    return params[0] if len(params) == 1 else params


@contextlib.contextmanager
def _limit_time(timeout: float | None) -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, timeout or 0)
    try:
        yield
    except SystemError as error:
        # Numba wraps an exception that a signal handler raises.
        if timeout and not signal.getitimer(signal.ITIMER_REAL)[0]:
            raise TimeoutError from error
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Session:
    """A competitor in this process."""

    def __init__(self, competitor: Competitor, variables: Variables) -> None:
        self._namespace = {"np": np, "get_params": get_params, **variables}
        exec(competitor.setup, self._namespace)
        statements = ast.parse(competitor.call).body
        if not isinstance(statements[-1], ast.Expr):
            statements += ast.parse("None").body
        *statements, last_statement = statements
        self._statements = compile(ast.Module(statements, []), competitor.name, "exec")
        self._expression = compile(ast.Expression(last_statement.value), competitor.name, "eval")

    def time_call(self, tol: float, repeat_count: int = 1, timeout: float | None = None) -> Timing:
        """Return the median of `repeat_count` calls. Raise TimeoutError after `timeout` seconds."""
        self._namespace["tol"], durations = tol, []
        if _PROC_DIRECTORY.exists():
            (_PROC_DIRECTORY / "clear_refs").write_text("5")
        initial_bytes = _read_peak_bytes()
        with _limit_time(timeout):
            for _ in range(repeat_count):
                start = time.perf_counter()
                exec(self._statements, self._namespace)
                answer = eval(self._expression, self._namespace)
                seconds = time.perf_counter() - start
                if isinstance(answer, ExternalTiming):
                    answer, seconds = answer
                durations.append(seconds)
        median = sorted(durations)[(repeat_count - 1) // 2]
        return Timing(median, answer, initial_bytes, _read_peak_bytes())


class Worker:
    """A competitor in a new process, whose variables come from the pickle files at `paths`.

    `overhead_seconds` is the time outside its calls: to start, import, load the data, and exit.
    """

    def __init__(self, competitor: Competitor, paths: list[Path]) -> None:
        environment = {
            name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES
        }
        self._name, start = competitor.name, time.perf_counter()
        self._process = subprocess.Popen(
            [competitor.executable, "-c", "from bench.worker import run_worker; run_worker()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=REPOSITORY_ROOT,
            env=environment,
        )
        # The pickle format of Path differs between Python versions.
        self.loading_seconds = self._send_request(competitor, list(map(str, paths)))
        self.overhead_seconds = time.perf_counter() - start

    def _send_request(self, *request: object) -> Any:
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        try:
            response = pickle.load(self._process.stdout)
        except EOFError:
            exit_code = self._process.wait()
            raise RuntimeError(f"the process of {self._name} exited with {exit_code}") from None
        if isinstance(response, TimeoutError):
            raise response
        return response

    def time_call(self, tol: float, repeat_count: int = 1, timeout: float | None = None) -> Timing:
        return self._send_request(tol, repeat_count, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        start = time.perf_counter()
        if error_type:
            self._process.kill()
        self._process.communicate()
        self.overhead_seconds += time.perf_counter() - start


class NpyFile(NamedTuple):
    """An array to load with NumPy, whose allocator, unlike pickle's, uses huge pages."""

    path: str


def load_variables(paths: list[Path]) -> Variables:
    variables = {}
    for path in paths:
        with open(path, "rb") as file:
            variables |= pickle.load(file)
    return {
        name: np.load(value.path) if isinstance(value, NpyFile) else value
        for name, value in variables.items()
    }


def suppress_warnings() -> None:
    """Peers warn about the loose tolerances of the search, and some add warning filters."""
    warnings.simplefilter("ignore")
    warnings.showwarning = lambda *_: None


def run_worker() -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def send_response(value: object) -> None:
        pickle.dump(value, responses)
        responses.flush()

    (competitor, paths), start = pickle.load(sys.stdin.buffer), time.perf_counter()
    variables = load_variables(paths)
    loading_seconds = time.perf_counter() - start
    suppress_warnings()
    sys.path.insert(0, competitor.checkout)
    session = Session(competitor, variables)
    send_response(loading_seconds)
    with contextlib.suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                send_response(session.time_call(*request))
            except TimeoutError as error:
                send_response(error)


def _read_peak_bytes() -> float:
    """Return the peak resident memory on Linux, and NaN elsewhere."""
    if not _PROC_DIRECTORY.exists():
        return np.nan
    match = re.search(r"VmHWM:\s+(\d+)", (_PROC_DIRECTORY / "status").read_text())
    return 1024.0 * int(match[1]) if match else np.nan
