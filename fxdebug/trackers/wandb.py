"""Reports in Weights & Biases: the summary and the picture, as media of the job's own run."""

import html
import logging
import sys
from typing import Any

from fxdebug.report import Report
from fxdebug.trackers.handler import Tracker


def log_to_wandb(run: Any = None) -> logging.Handler:
    """Send each report's summary and picture to Weights & Biases, with its training step.

    Without `run`, each goes to the run that is active at the time, so this may come before `wandb.init`.
    A later call takes the place of an earlier one. Returns the handler that it has added to the `fxdebug` logger.
    """
    return WeightsAndBiases(run).attach()


class WeightsAndBiases(Tracker):
    title, package = "W&B", "wandb"

    def __init__(self, run: Any) -> None:
        super().__init__()
        if run is not None and not all(hasattr(run, name) for name in ("log", "define_metric", "summary", "step")):
            raise TypeError(f"log_to_wandb takes a run from wandb.init, or nothing, not {type(run).__name__}")
        self._run = run

    def send(self, report: Report, key: str, step: int) -> None:
        from fxdebug.render import wording

        run = self._run or getattr(sys.modules.get("wandb"), "run", None)
        if run is None:
            raise LookupError("this process has no active run: wandb.init is yet to be called, or the run has finished")
        import wandb

        text = f'<!doctype html><meta charset="utf-8"><pre>{html.escape(report.summary())}</pre>'
        entries = {f"{key}/training_step": step, f"{key}/summary": wandb.Html(text, inject=False)}
        if (picture := self.picture_of(report)) is not None:
            caption = wording.joined(wording.headline(report), wording.moment(report))
            entries[f"{key}/picture"] = wandb.Image(picture, caption=caption)
        # W&B's step only rises, and it drops what is logged at an earlier one. So we give none, and commit no row.
        run.define_metric(f"{key}/*", step_metric=f"{key}/training_step")
        run.log(entries, commit=False)
        # That row waits for the job's next one, which a job that hangs never logs. A run's summary is sent at once.
        run.summary.update(entries)
        _ = run.step  # its answer shows that W&B's own process has all of this
