"""The progress output of `fit`: a bar on a terminal, and lines on standard error."""

import math
import sys
import time

from orthoharm.backend.progress import make_progress_bar

_MAX_EPOCH_LINES = 100
_LOG_INTERVAL_SECONDS = 300.0  # without a bar, a line follows this long after the last one


class ProgressReporter:
    """Reports the progress of a run that starts at `initial_step`, if it is `enabled`."""

    def __init__(self, enabled: bool, epochs: int, steps_per_epoch: int, initial_step: int) -> None:
        self._enabled = enabled
        self._epochs = epochs
        self._steps_per_epoch = steps_per_epoch
        self.bar = make_progress_bar(
            shown=enabled, total=epochs * steps_per_epoch, initial=initial_step, unit="step"
        )
        self._last_log_time = time.monotonic()

    def log_line(self, line: str) -> None:
        """Print `line` on standard error."""
        if self._enabled:
            self.bar.write(line, file=sys.stderr)
            sys.stderr.flush()
        self._last_log_time = time.monotonic()

    def report_step(self, completed_steps: int, loss: float) -> None:
        """Update the bar or, without one, log a line if one is due."""
        epoch, step = divmod(completed_steps - 1, self._steps_per_epoch)
        if not self.bar.disable:
            self.bar.set_postfix(epoch=epoch + 1, loss=f"{loss:.4f}", refresh=False)
            self.bar.update(completed_steps - self.bar.n)
        elif time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self.log_line(
                f"epoch {epoch + 1}/{self._epochs}, step {step + 1}/{self._steps_per_epoch}: "
                f"loss {loss:.4f}"
            )

    def report_epoch(self, completed_epochs: int, scores: dict[str, float]) -> None:
        """Log the `scores` of evenly spaced epochs, including the last."""
        epochs_per_line = math.ceil(self._epochs / _MAX_EPOCH_LINES)
        if (self._epochs - completed_epochs) % epochs_per_line == 0:
            line = ", ".join(f"{name.replace('_', ' ')} {x:.4f}" for name, x in scores.items())
            self.log_line(f"epoch {completed_epochs}/{self._epochs}: {line}")
