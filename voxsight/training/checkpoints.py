"""Saving a run as it goes, on a timer, each epoch and on a signal, and taking it up again."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from voxsight.parallel.placement import unwrap
from voxsight.terminal import say, warn
from voxsight.training.callbacks import Callback
from voxsight.training.checkpoint_file import DamagedCheckpointError, read_checkpoint, write_checkpoint
from voxsight.training.guard import require_finite_weights
from voxsight.training.loop import Trainer
from voxsight.training.selection import BestEpoch
from voxsight.training.steps import ModelForwardAndBackwardsOutputs


class Interrupted(KeyboardInterrupt):
    """A signal ended training, after a checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


class Checkpoints(Callback):
    """Must be the last callback, so that it saves the others' state after each event."""

    def __init__(self, folder: Path, best: BestEpoch) -> None:
        self.folder, self._best = folder, best
        self._signal: int | None = None
        self._saved_at = time.monotonic()

    def restore(self, trainer: Trainer) -> bool:
        """Load the newest checkpoint that is whole. False if there is none, so that the run starts afresh."""
        row_counts = None
        for path in reversed(self._files()):
            try:
                saved = read_checkpoint(path)
            except DamagedCheckpointError as error:
                warn(f"{path.name} is damaged ({error}). The work since the checkpoint before it is done again.")
                path.replace(path.with_suffix(".damaged"))
                continue
            vars(trainer.state).update(saved["state"])
            trainer.begin_steps()
            for name, part in _stateful_parts(trainer).items():
                if name in saved["parts"]:
                    part.load_state_dict(saved["parts"][name])
            row_counts = saved["rows"]
            say(f"Resuming from {path.name}.")
            break
        if trainer.params.dataframe_loggers:
            trainer.params.dataframe_loggers.rewind(row_counts or {})
        return row_counts is not None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM waits for the current step to end. A second one acts at once."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}

        def note(number: int, frame: object) -> None:
            self._signal = number
            signal.signal(number, before[signal.Signals(number)])

        for number in before:
            signal.signal(number, note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self._signal:
            raise Interrupted(self._signal)

    def on_batch_end(self, trainer: Trainer, sample: Any, outputs: ModelForwardAndBackwardsOutputs) -> None:
        is_due = time.monotonic() - self._saved_at >= trainer.config.checkpoint_interval
        if trainer.is_between_steps and (is_due or self._signal):
            require_finite_weights(trainer)
            self._save(trainer)

    def on_validation_batch_end(self, trainer: Trainer, sample: Any, outputs: ModelForwardAndBackwardsOutputs) -> None:
        if self._signal:
            self.on_batch_end(trainer, sample, outputs)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        state, loggers = trainer.state, trainer.params.dataframe_loggers
        trainer.budget.tick()
        content = {
            "state": asdict(state),
            "parts": {name: part.state_dict() for name, part in _stateful_parts(trainer).items()},
            "rows": loggers.row_counts() if loggers else {},
        }
        write_checkpoint(self._path(state.epoch, None if state.epoch_done else state.batch), content)
        best = self._path(self._best.epoch or 0, None)
        for path in self._files()[: -trainer.config.checkpoints_to_keep]:
            if path != best:
                path.unlink()
        self._saved_at = time.monotonic()
        if self._signal:
            raise Interrupted(self._signal)

    def _path(self, epoch: int, batch: int | None) -> Path:
        # Names sort in the order of saving.
        return self.folder / f"epoch_{epoch:06}_{'end' if batch is None else f'batch_{batch:07}'}.safetensors"

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("epoch_*.safetensors"))


def _stateful_parts(trainer: Trainer) -> dict[str, Any]:
    parts: dict[str, Any] = {"model": unwrap(trainer.model), "optimizer": trainer.optimizer}
    if not trainer.state.epoch_done:
        parts["records"] = trainer.steps.records
    if trainer.params.mean_teacher_model:
        parts["average"] = unwrap(trainer.params.mean_teacher_model)
    if trainer.params.gradient_scaler:
        parts["scaler"] = trainer.params.gradient_scaler
    seen: Counter[str] = Counter()
    for callback in trainer.callbacks:
        seen[name := type(callback).__name__] += 1
        parts[f"callback/{name}/{seen[name]}"] = callback
    return parts
