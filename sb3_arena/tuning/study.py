"""A study from start to end: search, choose among the best on fresh seeds, and measure the winner on yet others."""

import math
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.common.checks import check_choice
from sb3_arena.common.cores import usable_cores
from sb3_arena.common.signals import stop_signals_handled_by
from sb3_arena.tuning.database import Database
from sb3_arena.tuning.definition import read_definition, record_or_compare
from sb3_arena.tuning.ledger import Ledger, Proposer, identity, new_trial
from sb3_arena.tuning.migration import fresh_study_name, is_old, old_fresh_study_names, settings_of_old_study
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.options import SEEDS_PER_STAGE, Options
from sb3_arena.tuning.report import Measurement, Result, describe_trial, write_report, write_trial
from sb3_arena.tuning.scoring import Scoring
from sb3_arena.tuning.search import Search, is_whole, ranked
from sb3_arena.tuning.workers import TrialWorkers
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.env_ids import folder_name, full_id

_SECONDS_BETWEEN_LOOKS = 0.5


def tune(algo: str, env_id: str, **settings: Any) -> Result:
    """Run or resume a study: search, choose among the best trials on fresh seeds, and measure the winner on others.

    :param algo: a name such as "cem" or "ppo".
    :param env_id: an id that `make_vec_env` takes.
    :param settings: the arguments of `Objective`, which say what to search for, and those below.
    :param n_trials: in the whole study, over all calls (50).
    :param timeout: start no trial after this many seconds (None).
    :param n_jobs: processes, at most one for each core; -1 is all (1).
    :param sampler: "tpe" or "random" ("tpe").
    :param pruner: "leaders", "median", "halving" or "none" ("leaders").
    :param n_startup_trials: random trials before TPE takes over (10).
    :param n_finalists: trials to run again on fresh seeds (3).
    :param n_final_seeds: seeds to choose among those on, and as many again to measure the winner on (10).
    :param log_folder: the files go in `studies/NAME` under it ("logs").
    :param study_name: None is "ALGO-ENV".
    :param storage: a `.db` file, or a database's URL. None is `study.db` in the study's folder.
    :param lost_after: seconds without a heartbeat before another command's trial is run again (20).
    :param gym_packages: modules to import first, which register envs (none).
    :param verbose: 0 prints only errors (1).
    """
    with open_study(algo, env_id, **settings) as study:
        return study.run()


@contextmanager
def open_study(algo: str, env_id: str, must_exist: bool = False, /, **settings: Any) -> Iterator["Study"]:
    """Check everything, and only then make or open the study."""
    for name in settings:
        check_choice("setting", name, [*Options.__dataclass_fields__, *(Objective.__init__.__kwdefaults__ or ())])
    options = Options(**{name: settings.pop(name) for name in Options.__dataclass_fields__ if name in settings})
    import_packages(options.gym_packages)
    if not isinstance(env_id, str):
        raise ValueError(f"Tuning needs the id of an env, not {env_id!r:.60}. Give it one with gymnasium.register.")
    name = options.study_name or f"{algo}-{folder_name(full_id(env_id))}"
    folder = Path(options.log_folder, "studies", name)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning))
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        database = Database(str(options.storage or folder / "study.db"), options.lost_after)
        with closing(database), database.explained():
            earlier = database.find(name)
            if must_exist and not earlier:
                raise ValueError(f"There is no study {name} in {database.shown}. Repeat the flags that made it.")
            if earlier and (definition := read_definition(earlier, folder)):
                settings = settings_of_old_study(definition, folder, settings)
            yield Study(Objective(algo, env_id, **settings), options, database, name, folder)


class Study:
    """One command's part in a study. `open_study` makes it."""

    def __init__(self, objective: Objective, options: Options, database: Database, name: str, folder: Path) -> None:
        self.objective, self.options, self.database, self.folder = objective, options, database, folder
        self.space = objective.searched_space()
        self.ledger = Ledger(database, name, objective.direction)
        with database.locked():
            definition = record_or_compare(self.ledger.study, objective, folder)
        # Fresh runs are a study too, so they are shared, retried and kept just as trials are.
        self.fresh_ledger = Ledger(database, fresh_study_name(name, definition), objective.direction)
        self._old_fresh_studies = list(filter(None, map(database.find, old_fresh_study_names(name, definition))))
        #: Whether `train` repeats its runs exactly, which it cannot for those of an earlier release.
        self._replays = not is_old(definition)
        self.n_jobs = usable_cores() if options.n_jobs == -1 else min(options.n_jobs, usable_cores())
        self._errors_shown: set[str] = set()
        self._is_stopping = False

    def say(self, text: str) -> None:
        if self.options.verbose > 0:
            print(text, flush=True)

    def run(self) -> Result:
        config, options = self.objective.config, self.options
        jobs = f"{self.n_jobs} at a time" + " (one for each core)" * (self.n_jobs < options.n_jobs)
        self.say(f"Tuning {config.algo} on {config.env_id}: {options.n_trials} trials, {jobs}")
        self.say(f"Searching {', '.join(self.space.dimensions)}")
        for key, reason in self.objective.left_out.items():
            self.say(f"Not searching {key}: {reason}")
        self.say(f"Study: {self.ledger.study.study_name} in {self.database.shown}")
        with self._signals_put_off(), TrialWorkers(self.n_jobs, self.objective, options.gym_packages) as workers:
            trials = self.search(workers)
            order = ranked(trials, self.objective.scoring)
            if not any(map(is_whole, trials)):
                raise RuntimeError(_why_no_winner(trials))
            rivals = [trial for trial in order if is_whole(trial) and trial.params != self.objective.start_params]
            finalists = self._measure(workers, [None, *rivals[: options.n_finalists]], stage=1)
            winner = choose(finalists, self.objective.scoring)
            # Having been picked for it, the winner's mean there is too kind. These seeds decide nothing.
            start, final = self._measure(workers, [None, winner.trial], stage=2)
        result = Result(self.folder, self.ledger.study, config.overlay(final.changes), final, start, finalists)
        self.say("\n" + write_report(result, self.objective, order, options.gym_packages, self._replays))
        if not math.isfinite(winner.mean):
            raise RuntimeError("Every finalist failed or diverged on fresh seeds, so best.yml is the starting config.")
        return result

    @contextmanager
    def _signals_put_off(self) -> Iterator[None]:
        """Only note a signal to stop, for the main loop to act on. Raised inside a finaliser, it would be lost."""

        def note(*_: object) -> None:
            if self._is_stopping:
                raise KeyboardInterrupt
            self._is_stopping = True

        with stop_signals_handled_by(note):
            yield
        if self._is_stopping:  # It came after the last look.
            raise KeyboardInterrupt

    def search(self, workers: TrialWorkers) -> list[FrozenTrial]:
        search = Search(self.objective, self.options)
        if earlier := sum(trial.state.is_finished() for trial in self.ledger.trials()):
            self.say(f"Carrying on from {earlier} finished trials")
        self._work(self.ledger, workers, search.propose, search)
        if search.is_exhausted:
            self.say("Every point of the space has been tried.")
        return self.ledger.trials()

    def export_trial(self, number: int) -> None:
        """Write one trial's config, and say how to replay its runs."""
        trials = {trial.number: trial for trial in self.ledger.study.trials if "seeds" in trial.user_attrs}
        if number not in trials:
            raise ValueError(f"There is no trial {number}. The study has {len(trials)}, counted from 0.")
        print(write_trial(trials[number], self.objective, self.folder, self.options.gym_packages, self._replays))

    def _measure(self, workers: TrialWorkers, trials: list[FrozenTrial | None], stage: int) -> list[Measurement]:
        """Run each trial's config, or for None the starting one, on the seeds of this stage."""
        first = self.objective.seeds[0] + stage * SEEDS_PER_STAGE
        seeds = range(first, first + self.options.n_final_seeds)
        changes: list[dict] = [trial.user_attrs["values"] if trial else {} for trial in trials]
        wanted = {(identity(values), seed): values for seed in seeds for values in changes}

        def by_key(runs: list[FrozenTrial]) -> dict[tuple[str, int], FrozenTrial]:
            return {(identity(run.user_attrs["values"]), run.user_attrs["seeds"][0]): run for run in runs}

        def propose(runs: list[FrozenTrial]) -> FrozenTrial | None:
            known = by_key(runs)
            return next((new_trial(values, [key[1]]) for key, values in wanted.items() if key not in known), None)

        names = ", ".join(dict.fromkeys(f"trial {t.number}" if t else "the starting config" for t in trials))
        old = (by_key(study.get_trials(states=[TrialState.COMPLETE])) for study in self._old_fresh_studies)
        if runs := next((runs for runs in old if wanted.keys() <= runs.keys()), None):
            self.say(f"Keeping an earlier release's runs of {names} on seeds {seeds[0]} to {seeds[-1]}")
        else:
            self.say(f"Running {names} on seeds {seeds[0]} to {seeds[-1]}")
            self._work(self.fresh_ledger, workers, propose)
            runs = by_key(self.fresh_ledger.trials())
        return [
            Measurement.of(trial, [runs[identity(values), seed] for seed in seeds], self.objective.scoring)
            for trial, values in zip(trials, changes, strict=True)
        ]

    def _work(self, ledger: Ledger, workers: TrialWorkers, propose: Proposer, search: Search | None = None) -> None:
        """Keep the workers busy until no command has a trial left to start or to finish."""
        last_beat = time.monotonic()
        try:
            while True:
                if self._is_stopping:
                    raise KeyboardInterrupt
                while len(workers.busy) < workers.size and (trial := ledger.claim(propose)):
                    workers.start(trial, search.thresholds if search else None)
                if not workers.busy and not ledger.others_running:
                    return
                for trial, outcome in workers.outcomes(_SECONDS_BETWEEN_LOOKS):
                    if outcome.died and self._is_stopping:  # The same signal has ended the worker.
                        continue
                    is_retried = ledger.finish(trial, outcome)
                    name = f"Trial {trial.number} of {ledger.study.study_name}"
                    if outcome.died:
                        fate = "It will be run again." if is_retried else "It is given up."
                        print(f"{name}: {outcome.error} {fate}", file=sys.stderr)
                    elif outcome.error is not None and outcome.error not in self._errors_shown:
                        self._errors_shown.add(outcome.error)
                        print(f"{name} failed:\n{outcome.error}", file=sys.stderr)
                    if search:
                        self.say(describe_trial(trial, outcome))
                if time.monotonic() - last_beat > self.options.lost_after / 10:
                    ledger.beat()
                    last_beat = time.monotonic()
        finally:
            with suppress(RuntimeError), self.database.explained():  # It may be the database that has stopped us.
                ledger.release()


def choose(finalists: list[Measurement], scoring: Scoring) -> Measurement:
    """The best finalist, if it leads the first, which is the starting config, by more than a standard error."""
    start, best = finalists[0], max(finalists, key=lambda each: scoring.signed(each.mean))
    if not math.isfinite(start.mean):
        return best
    improvements = best.improvements_over(start, scoring)
    return best if fmean(improvements) > stdev(improvements) / math.sqrt(len(improvements)) else start


def _why_no_winner(trials: list[FrozenTrial]) -> str:
    errors = [trial.user_attrs["error"] for trial in trials if "error" in trial.user_attrs]
    if errors and len(errors) == len(trials):
        return f"All {len(errors)} trials failed. The last: {errors[-1].strip().splitlines()[-1]}"
    if not trials:
        return "The time was up before a trial could start. Raise --timeout."
    return f"None of the {len(trials)} trials has a score: each diverged or failed. Check the env, or narrow the space."
