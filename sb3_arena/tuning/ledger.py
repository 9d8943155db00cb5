"""An Optuna study as a list of work that any number of commands take from, and that survives their deaths."""

import json
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.tuning.database import Database
from sb3_arena.tuning.scoring import Outcome

MAX_ATTEMPTS = 3

#: Is shown the trials that count, and returns the next one to run, if there is one.
Proposer = Callable[[list[FrozenTrial]], FrozenTrial | None]


def new_trial(values: dict[str, Any], seeds: list[int], **sampled: Any) -> FrozenTrial:
    """A trial is `values` to lay over the starting config, and the seeds to train them on."""
    return optuna.create_trial(state=TrialState.RUNNING, user_attrs={"values": values, "seeds": seeds}, **sampled)


def identity(values: dict[str, Any]) -> str:
    return json.dumps(values, sort_keys=True)


class Ledger:
    """One study, and the trials in it that this command is running."""

    def __init__(self, database: Database, name: str, direction: Any) -> None:
        self.database, self.storage = database, database.storage
        self.study = optuna.create_study(
            storage=self.storage, study_name=name, direction=direction, load_if_exists=True
        )
        self.study_id = self.storage.get_study_id_from_name(name)
        #: The storage's id for each of our running trials, by number.
        self.running: dict[int, int] = {}
        self.others_running = False
        self._failed_here: set[int] = set()

    def trials(self) -> list[FrozenTrial]:
        """The trials that count. Earlier failures do not, so the same command makes them up once a bug is mended."""
        return [
            trial
            for trial in self.study.get_trials(deepcopy=False)
            if "seeds" in trial.user_attrs and (trial.state != TrialState.FAIL or trial.number in self._failed_here)
        ]

    def claim(self, propose: Proposer) -> FrozenTrial | None:
        """Start a trial that is waiting to be run again, or else the one that `propose` makes."""
        with self.database.transaction(self.study_id):
            trials = self.trials()
            if self._look_at_others(trials):
                self._record_heartbeats(self.running.values())  # This machine may have been asleep.
                with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                    optuna.storages.fail_stale_trials(self.study)
                self._look_at_others(trials := self.trials())
            if trial := next((trial for trial in trials if trial.state == TrialState.WAITING), None):
                trial_id = self.storage.get_trial_id_from_study_id_trial_number(self.study_id, trial.number)
                self.storage.set_trial_state_values(trial_id, TrialState.RUNNING)
            elif trial := propose(trials):
                trial_id = self.storage.create_new_trial(self.study_id, trial)
                trial.number = self.storage.get_trial_number_from_id(trial_id)
            else:
                return None
            self._record_heartbeats([trial_id])
            self.running[trial.number] = trial_id
        return trial

    def _look_at_others(self, trials: list[FrozenTrial]) -> bool:
        self.others_running = any(t.state == TrialState.RUNNING and t.number not in self.running for t in trials)
        return self.others_running

    def finish(self, trial: FrozenTrial, outcome: Outcome) -> None:
        trial_id = self.running[trial.number]
        # If we were silent for long enough, another command has taken the trial over.
        with suppress(UpdateFinishedTrialError), self.database.transaction(self.study_id):
            if outcome.error is not None:
                self._fail(trial.number, trial_id, outcome.error)
            else:
                for step, value in outcome.reports.items():
                    self.storage.set_trial_intermediate_value(trial_id, step, value)
                self.storage.set_trial_user_attr(trial_id, "runs", outcome.runs)
                state = TrialState.PRUNED if outcome.pruned else TrialState.COMPLETE
                self.storage.set_trial_state_values(trial_id, state, [outcome.value])
        del self.running[trial.number]

    def lose(self, trial: FrozenTrial, reason: str) -> bool:
        """Note that the trial's worker died. Returns whether it will be run again."""
        trial_id, is_retried = self.running.pop(trial.number), True
        with suppress(UpdateFinishedTrialError), self.database.transaction(self.study_id):
            self._fail(trial.number, trial_id, reason)
            if is_retried := queue_again(self.study, trial):
                self._failed_here.discard(trial.number)
        return is_retried

    def _fail(self, number: int, trial_id: int, error: str) -> None:
        self.storage.set_trial_user_attr(trial_id, "error", error)
        self.storage.set_trial_state_values(trial_id, TrialState.FAIL)
        self._failed_here.add(number)

    def beat(self) -> None:
        """Tell other commands that our trials are alive."""
        with self.database.transaction(self.study_id):
            self._record_heartbeats(self.running.values())

    def _record_heartbeats(self, trial_ids: Iterable[int]) -> None:
        for trial_id in trial_ids:
            self.storage.record_heartbeat(trial_id)

    def release(self) -> None:
        """Hand back the trials that we will not finish, so that nobody has to wait for their heartbeats to stop."""
        while self.running:
            with suppress(UpdateFinishedTrialError, KeyError):  # KeyError: its claim was interrupted.
                self.storage.set_trial_state_values(self.running.popitem()[1], TrialState.WAITING)


def queue_again(study: optuna.Study, lost: FrozenTrial) -> bool:
    """Add a waiting copy of a lost trial, unless it is the trial itself that keeps killing its workers."""
    earlier = [*lost.user_attrs.get("retry_of", []), lost.number]
    if len(earlier) >= MAX_ATTEMPTS or "seeds" not in lost.user_attrs:
        return False
    attributes = {"values": lost.user_attrs["values"], "seeds": lost.user_attrs["seeds"], "retry_of": earlier}
    study.add_trial(
        optuna.create_trial(
            state=TrialState.WAITING, params=lost.params, distributions=lost.distributions, user_attrs=attributes
        )
    )
    return True
