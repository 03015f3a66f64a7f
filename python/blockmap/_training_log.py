"""A Python trainer's lines in the training log, which docs/training.md describes."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from ._errors import BadInput
from ._peak_memory import peak_megabytes

_Batch = TypeVar("_Batch")


class Averager:
    """Adds up amounts and what they are per: seconds per step, samples per second."""

    def __init__(self) -> None:
        self.reset()

    def add(self, amount: float, per: float = 1) -> None:
        amount, per = _number(amount, "amount"), _number(per, "per")
        self._amount += amount
        self._per += per

    def mean(self) -> float:
        """0 if there is nothing to divide by."""
        return self._amount / self._per if self._per > 0 else 0.0

    def reset(self) -> None:
        self._amount = 0.0
        self._per = 0.0


class _Window:
    """The steps since the last line."""

    def __init__(self) -> None:
        self.steps = 0
        self.samples = 0
        self.loss = Averager()
        self.batch_cost = Averager()
        self.reader_cost = Averager()
        self.ips = Averager()


class TrainingLog:
    """Times a training loop, and writes the built-in trainer's lines to standard error.

    A line comes every `log_every` steps and after the last of `total_steps`. A resumed job says
    how many of them are `steps_done`. The file `metrics` gets the figures as JSON Lines. So
    does a TensorBoard `writer`, or anything else with its `add_scalar(tag, value, step)`. As a
    context manager, it flushes at the end.
    """

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        log_every: int = 10,
        steps_done: int = 0,
        metrics: str | os.PathLike[str] | None = None,
        writer: Any = None,
    ) -> None:
        if writer is not None and not callable(getattr(writer, "add_scalar", None)):
            raise BadInput(f"the writer needs add_scalar(), as a SummaryWriter has; not {writer!r}")
        self._writer = writer
        self._total_steps = None if total_steps is None else _count(total_steps, "total_steps")
        self._log_every = _count(log_every, "log_every", least=1)
        self._step = _count(steps_done, "steps_done")
        rank = os.environ.get("PADDLE_TRAINER_ID") or os.environ.get("PADDLE_INIT_TRAINER_ID")
        self._role = f"trainer {rank or 0}"
        self._metrics = None if metrics is None else Path(metrics).absolute()
        failure = self._append_to_metrics("")
        if failure:
            raise BadInput(failure)
        self._window = _Window()
        self._lr: float | None = None
        self._reader_seconds: float | None
        self._start_step()

    def __enter__(self) -> TrainingLog:
        self._start_step()
        return self

    def __exit__(self, *exception: object) -> None:
        self.flush()
        if hasattr(self._writer, "flush"):
            self._writer.flush()

    def timed(self, batches: Iterable[_Batch]) -> Iterator[_Batch]:
        """Yields `batches`, and counts the wait for them as `reader_cost`.

        A step then starts when it asks for its first batch, so what is done between epochs is in
        no step's cost.
        """
        asked = time.perf_counter()
        for batch in batches:
            if self._reader_seconds is None:
                self._started, self._reader_seconds = asked, 0.0
            self._reader_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def step(self, loss: Any, samples: int, *, lr: Any = None) -> None:
        """Ends a step, in which this trainer's `samples` had a mean of `loss`.

        `loss` and `lr` are numbers, or tensors of one element. Without samples `loss` is not read.
        """
        samples = _count(samples, "samples")
        self._lr = None if lr is None else _number(lr, "lr")
        window = self._window
        # Before the clock is read: this is where the step's work on a GPU is waited for.
        if samples > 0:
            window.loss.add(_number(loss, "loss") * samples, samples)
        seconds = time.perf_counter() - self._started
        window.batch_cost.add(seconds)
        window.reader_cost.add(self._reader_seconds or 0.0)
        window.ips.add(samples, seconds)
        window.samples += samples
        window.steps += 1
        self._step += 1
        if self._step % self._log_every == 0 or self._step == self._total_steps:
            self.flush()
        self._start_step()

    def evaluation(self, samples: int, **results: Any) -> None:
        """Writes the results of evaluating `samples` samples: `evaluation(360, accuracy=0.9)`."""
        samples = _count(samples, "samples")
        figures = {f"eval_{name}": _number(value, name) for name, value in results.items()}
        self.flush()
        texts = [f"evaluation after step {self._step}", f"eval_samples: {samples}"]
        for name, value in figures.items():
            texts.append(f"{name if name.isprintable() else ascii(name)}: {value:.6f}")
        self._write("evaluation", texts, {"step": self._step, "samples": samples, **figures})
        self._start_step()

    def flush(self) -> None:
        """Writes a line for the steps since the last one, if there are any."""
        window, self._window = self._window, _Window()
        if window.steps == 0:
            return
        figures: dict[str, float] = {"step": self._step}
        texts = [f"step: {self._step}"]
        speed = window.ips.mean() if window.batch_cost.mean() > 0 else None
        for name, value, decimals, unit in (
            ("lr", self._lr, _decimals_of_rate(self._lr, 6), ""),
            ("loss", window.loss.mean() if window.samples > 0 else None, 6, ""),
            ("batch_cost", window.batch_cost.mean(), 5, " s"),
            ("reader_cost", window.reader_cost.mean(), 5, " s"),
            ("ips", speed, _decimals_of_rate(speed, 2), " samples/s"),
        ):
            if value is not None:
                figures[name] = value
                texts.append(f"{name}: {value:.{decimals}f}{unit}")
        if self._total_steps is not None:
            eta = int(max(self._total_steps - self._step, 0) * window.batch_cost.mean())
            figures.update(total_steps=self._total_steps, eta_seconds=eta)
            texts[0] += f"/{self._total_steps}"
            texts.append(f"eta: {eta // 3600:02}:{eta // 60 % 60:02}:{eta % 60:02}")
        figures["samples"] = window.samples
        for name, megabytes in peak_megabytes().items():
            figures[f"{name}_mb"] = megabytes
            texts.append(f"{name}: {megabytes} MB")
        self._write("step", texts, figures)

    def _start_step(self) -> None:
        self._started = time.perf_counter()
        self._reader_seconds = None

    def _write(self, event: str, texts: list[str], figures: dict[str, float]) -> None:
        self._log(", ".join(texts))
        for name, value in figures.items() if self._writer is not None else ():
            if name not in ("step", "total_steps"):
                tag = f"train/{name}" if event == "step" else f"eval/{name.replace('eval_', '', 1)}"
                self._writer.add_scalar(tag, value, self._step)
        record = {"event": event, "role": self._role, "time": round(time.time(), 3)}
        record.update({key: each if math.isfinite(each) else None for key, each in figures.items()})
        failure = self._append_to_metrics(json.dumps(record) + "\n")
        if failure:
            self._log(f"{failure}; going on without it")
            self._metrics = None

    def _log(self, message: str) -> None:
        now = datetime.now(timezone.utc).replace(tzinfo=None).isoformat(timespec="milliseconds")
        # One write, so that processes which share the stream do not mix their lines.
        sys.stderr.write(f"{now}Z {self._role}: {message}\n")
        sys.stderr.flush()

    def _append_to_metrics(self, text: str) -> str | None:
        """Returns what went wrong, if anything did."""
        if self._metrics is not None:
            try:
                with self._metrics.open("a") as file:
                    file.write(text)
            except OSError as error:
                return f"cannot write {str(self._metrics)!r}: {error.strerror}"
        return None


def _decimals_of_rate(rate: float | None, least: int) -> int:
    """Enough for three significant digits, so that no rate reads as 0."""
    if rate is None or not 0 < rate < 1:
        return least
    return max(least, 2 - math.floor(math.log10(rate)))


def _number(value: Any, name: str) -> float:
    try:
        # float() alone warns of a tensor that needs a gradient, and refuses NumPy's shape [1].
        return float(value.item() if hasattr(value, "item") else value)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise BadInput(f"{name} must be a number or a tensor of one element: {error}") from None


def _count(value: Any, name: str, least: int = 0) -> int:
    number = _number(value, name)
    if not (number.is_integer() and number >= least):
        raise BadInput(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(number)
