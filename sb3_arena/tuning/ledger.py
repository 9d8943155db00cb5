"""An Optuna study as a list of work that any number of commands take from, and that survives their deaths.

Heartbeats, finding lost trials and queueing them again are Optuna's.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.tuning.database import MAX_RETRIES, Database
from sb3_arena.tuning.scoring import Outcome

#: Is shown the trials that count, and returns the next one to run, if there is one.
Proposer = Callable[[list[FrozenTrial]], FrozenTrial | None]


def new_trial(values: dict[str, Any], seeds: list[int], **sampled: Any) -> FrozenTrial:
    """A trial is `values` to lay over the starting config, and the seeds to train them on."""
    return optuna.create_trial(state=TrialState.WAITING, user_attrs={"values": values, "seeds": seeds}, **sampled)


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
        trials = [trial for trial in self.study.get_trials(deepcopy=False) if "seeds" in trial.user_attrs]
        self.others_running = any(t.state == TrialState.RUNNING and t.number not in self.running for t in trials)
        return [trial for trial in trials if trial.state != TrialState.FAIL or trial.number in self._failed_here]

    def claim(self, propose: Proposer) -> FrozenTrial | None:
        """Start a trial that is waiting to be run again, or else the one that `propose` makes."""
        with self.database.locked(self.study_id):
            trials = self.trials()
            if self.others_running:
                self.beat()  # This machine may have been asleep.
                optuna.storages.fail_stale_trials(self.study)
                trials = self.trials()
            if trial := next((trial for trial in trials if trial.state == TrialState.WAITING), None):
                trial_id = self.storage.get_trial_id_from_study_id_trial_number(self.study_id, trial.number)
            elif trial := propose(trials):
                trial_id = self.storage.create_new_trial(self.study_id, trial)
                trial.number = self.storage.get_trial_number_from_id(trial_id)
            else:
                return None
            self.running[trial.number] = trial_id
            self.storage.record_heartbeat(trial_id)  # First: a running trial with none would never count as lost.
            self.storage.set_trial_state_values(trial_id, TrialState.RUNNING)
        return trial

    def finish(self, trial: FrozenTrial, outcome: Outcome) -> bool:
        """Store how the trial ended. Returns whether it will be run again, as it is if its worker died."""
        trial_id = self.running[trial.number]
        is_retried = outcome.died and len(self.database.retry.retry_history(trial)) < MAX_RETRIES
        # If we were silent for long enough, another command has taken the trial over.
        with suppress(UpdateFinishedTrialError), self.database.locked(self.study_id):
            if outcome.error is None:
                for step, value in outcome.reports.items():
                    self.storage.set_trial_intermediate_value(trial_id, step, value)
                self.storage.set_trial_user_attr(trial_id, "runs", outcome.runs)
                state = TrialState.PRUNED if outcome.pruned else TrialState.COMPLETE
                self.storage.set_trial_state_values(trial_id, state, [outcome.value])
            else:
                self.storage.set_trial_user_attr(trial_id, "error", outcome.error)
                self.storage.set_trial_state_values(trial_id, TrialState.FAIL)
                if is_retried:
                    self.database.retry(self.study, trial)
                else:
                    self._failed_here.add(trial.number)
        del self.running[trial.number]
        return is_retried

    def beat(self) -> None:
        """Tell other commands that our trials are alive."""
        for trial_id in self.running.values():
            self.storage.record_heartbeat(trial_id)

    def release(self) -> None:
        """Hand back the trials that we will not finish, so that nobody has to wait for their heartbeats to stop."""
        while self.running:
            with suppress(UpdateFinishedTrialError):
                self.storage.set_trial_state_values(self.running.popitem()[1], TrialState.WAITING)
