"""Runs the steps, and decides when to score, save and stop."""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from .. import pictures
from ..errors import DataError, RunError
from ..settings import Settings
from ..tasks import TASKS, Task
from . import processes, run_folder
from .batches import Dealer
from .step import Evaluator, Learner, make_update, replicate


def train(settings: Settings) -> bool:
    """Returns whether the run reached `--steps`; it did not if it was interrupted."""
    team = processes.join(settings)
    with team.watching():
        # At once, as the first collective gives up on a process that is late, say with its data.
        team.require_same(settings.identity() | {"steps": settings.steps, "eval_every": settings.eval_every})
        task = TASKS[settings.model](settings, slice(team.index, None, team.processes))
        team.require_same({"data": task.dataset.fingerprint})
        try:
            params, state = jax.device_get(task.init(jax.random.key(settings.seed)))
        except ValueError as error:
            raise RunError(str(error)) from error
        identity = settings.identity() | {"data": task.dataset.fingerprint}
        # Never below the default, so that a short run is the start of a longer one and can grow into it.
        decay_steps = max(settings.steps, task.defaults.steps)
        claim = run_folder.claim(settings.out, identity, decay_steps) if team.index == 0 else nullcontext()
        with claim as folder:
            return _Run(task, team, folder, params, state).finish()


class _Run:
    """Every process takes the same path through it. Only process 0 has a `folder`, and prints."""

    def __init__(
        self, task: Task, team: processes.Team, folder: run_folder.RunFolder | None, params: Any, state: Any
    ) -> None:
        self.task, self.team, self.folder, self.settings = task, team, folder, task.settings
        self.decay_steps = int(team.from_first(np.int32(folder.identity["decay_steps"] if folder else 0)))
        optimizer = task.optimizer(self.decay_steps)
        step, learner = 0, Learner(params, state, jax.device_get(jax.jit(optimizer.init)(params)))
        if folder:
            step, learner = folder.resume(learner)
        self.step = self.saved_step = int(team.from_first(np.int32(step)))
        self.learner = replicate(team.from_first(learner), team.local_devices)
        self.dealer = Dealer(task.dataset, team, self.settings.seed, task.noise_size, self.settings.flip)
        self.update, self.evaluator = make_update(task, optimizer), Evaluator(task, self.dealer)
        self.score: float | None = None

    def finish(self) -> bool:
        self._introduce()
        if self.step >= self.settings.steps:
            self._say(f"This run has already reached step {self.step}. A larger --steps continues it.")
            self._evaluate()
        with _stop_requests() as stop:
            try:
                self._take_steps(stop)
            except DataError:
                self._save()  # so that the run resumes here once the file is mended
                raise
            self._save()
            self._draw_curves()
        if self.step < self.settings.steps:
            self._say(f"Interrupted, and saved at step {self.step}. The same command resumes the run.")
            return False
        score = "not finite" if self.score is None else f"{self.score:.4f}"
        self._say(
            f"Step {self.step}: held-out {self.task.metric} {score}. Results are in {self.settings.out}"
        )
        return True

    def _take_steps(self, stop: threading.Event) -> None:
        settings, metric = self.settings, self.task.metric
        if self.step >= settings.steps:
            return
        pause = 0.1 if sys.stderr.isatty() else 10
        bar = tqdm(
            total=settings.steps, initial=self.step, unit="step", mininterval=pause, disable=not self.folder
        )
        with bar, ThreadPoolExecutor(1) as reader:
            upcoming = reader.submit(self.dealer.training, self.step, settings.batch_size)
            while self.step < settings.steps:
                batch = upcoming.result()
                upcoming = reader.submit(self.dealer.training, self.step + 1, settings.batch_size)
                # The request travels with the gradients, so that all processes stop at the same step.
                votes = np.full(self.team.local_devices, stop.is_set(), np.float32)
                self.learner, *results = self.update(self.learner, batch, votes)
                losses, stopping = jax.device_get(results)
                self.step += 1
                record = {"step": self.step, "loss": None} | {name: float(x) for name, x in losses.items()}
                if not math.isfinite(losses["loss"]):
                    raise self._diverged(f"the loss is non-finite ({losses['loss']})")
                try:
                    if is_scored := self.step == settings.steps or self.step % settings.eval_every == 0:
                        record[metric] = self._evaluate()
                finally:
                    if self.folder:
                        self.folder.log(record)
                scored = "" if self.score is None else f", {metric} {self.score:.3f}"
                bar.set_postfix_str(f"loss {losses['loss']:.3f}{scored}", refresh=False)
                bar.update()
                if stopping or self.step == settings.steps:
                    return
                if self.step % settings.checkpoint_every == 0:
                    self._save()
                if is_scored:
                    self._draw_curves()

    def _evaluate(self) -> float | None:
        score, examples = self.evaluator.score(self.learner), self.evaluator.examples(self.learner)
        if self.folder:
            self.folder.save_picture("samples.png", self.task.picture(*examples))
        self.score = score if math.isfinite(score) else None  # JSON has no NaN
        return self.score

    def _save(self) -> None:
        if self.folder and self.step:
            learner = jax.device_get(self.learner)
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(learner)):
                raise self._diverged("the weights or their statistics are non-finite")
            if self.step > self.saved_step:
                self.folder.save_checkpoint(self.step, learner)
                self.saved_step = self.step
            self.folder.save_weights(learner, self.task.metadata() | {"step": str(self.step)})

    def _draw_curves(self) -> None:
        if self.folder and self.folder.records:
            self.folder.save_picture("loss.png", pictures.curves(self.folder.records, self.task.metric))

    def _diverged(self, cause: str) -> RunError:
        kept = f"The last good checkpoint, of step {self.saved_step}, is kept. " if self.saved_step else ""
        return RunError(f"{cause} at step {self.step}. {kept}Try a lower --learning-rate, with a new --out.")

    def _introduce(self) -> None:
        data, team = self.task.dataset, self.team
        classes = f" in {len(data.classes)} classes" if data.classes else ""
        size, shape = sum(x.size for x in self.learner.params.values()), "x".join(map(str, data.shape))
        counts = f"{data.train.size} training and {data.held_out.size} held out"
        self._say(f"Data: {data.name}; {counts}, {shape}{classes}")
        where = f"{team.devices} {jax.default_backend()} device{'s' * (team.devices > 1)}"
        where += f" in {team.processes} processes" * (team.processes > 1)
        self._say(f"Model: {self.settings.model}; {size:,} parameters, {self.settings.dtype}, on {where}")
        if 0 < self.step < self.settings.steps:
            self._say(f"Resuming from step {self.step}")
        if self.task.decays and self.decay_steps < self.settings.steps:
            self._say(f"The learning rate is at its floor from step {self.decay_steps} on (--decay-steps)")

    def _say(self, line: str) -> None:
        if self.folder:
            print(line, flush=True)


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C or SIGTERM sets the event. A second Ctrl-C leaves at once."""
    requested = threading.Event()

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
