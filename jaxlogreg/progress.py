"""A progress bar that appears only after a delay, and only in an interactive session."""

import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn, Self

if TYPE_CHECKING:
    from tqdm import tqdm

_DELAY_SECONDS = 1.0


class Progress:
    """`enabled` forces the bar on or off; None shows it on a terminal or in a notebook."""

    def __init__(
        self, enabled: bool | None, label: str, unit: str, total: int | None = None
    ) -> None:
        self._enabled = enabled
        self._show_time = time.perf_counter() + (0 if enabled else _DELAY_SECONDS)
        self._options = {"desc": label, "unit": unit, "total": total, "leave": False}
        self._bar: tqdm[NoReturn] | None = None
        self._lock = threading.Lock()

    def update(self, completed_count: int, note: str = "", *values: object) -> None:
        """`note` is formatted with `values` only if the bar is shown."""
        if self._enabled is False or time.perf_counter() < self._show_time:
            return
        if self._enabled or "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)():
            with self._lock:
                self._draw_bar(int(completed_count), note.format(*values))

    def _draw_bar(self, completed_count: int, note: str) -> None:
        if self._bar is None:
            # The text bar works in notebooks too, and needs no widgets there.
            from tqdm import tqdm

            self._bar = tqdm(initial=completed_count, postfix=note, **self._options)  # type: ignore[call-overload]
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(completed_count - self._bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
