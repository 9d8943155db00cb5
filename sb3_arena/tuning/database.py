"""Opening a study's database, and keeping its password out of everything that we print or write."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock
from optuna.storages import RDBStorage, RetryHeartbeatStaleTrialCallback
from sqlalchemy import func, select
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError

from sb3_arena.zoo.configs.classes import import_extra

#: A trial that has lost this many more workers is taken to be what kills them.
MAX_RETRIES = 2
_FORMS = "a .db file, sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
_LOCK_NUMBER = 0x5B3A
_SECONDS_TO_CONNECT = 10
_SECONDS_TO_LOCK = 120


def parse_url(storage: str) -> sqlalchemy.URL:
    """No message here quotes the text, since it may hold a password where we did not expect one."""
    if "://" not in storage:
        if not storage.endswith((".db", ".sqlite", ".sqlite3")) or "@" in Path(storage).name:
            raise ValueError(f"--storage must be {_FORMS}.")
        return sqlalchemy.URL.create("sqlite", database=storage)
    try:
        url = sqlalchemy.make_url(storage)
    except (ArgumentError, ValueError):
        raise ValueError(f"--storage must be {_FORMS}.") from None
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise ValueError(f"--storage needs a file, so that the study can be resumed: {_FORMS}.")
    elif storage.count("@") > 1:
        raise ValueError("--storage has more than one @. Write one that is part of the password as %40.")
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


class Database:
    """Optuna's own tables, so optuna-dashboard and `optuna.load_study` read them. It connects on first use.

    :param storage: a file or a URL.
    :param lost_after: seconds without a heartbeat, after which Optuna fails a trial and queues it again.
    """

    def __init__(self, storage: str, lost_after: int) -> None:
        self.url = url = parse_url(storage)
        self.kind, self.lost_after = url.get_backend_name(), lost_after
        #: The URL with no password and no query, which can hold another.
        self.shown = sqlalchemy.URL.create(url.drivername, url.username, None, url.host, url.port, url.database)
        self.retry = RetryHeartbeatStaleTrialCallback(MAX_RETRIES)
        timeouts = {"sqlite": {"timeout": _SECONDS_TO_LOCK}, "postgresql": {"connect_timeout": _SECONDS_TO_CONNECT}}
        self._options: dict = {"pool_pre_ping": self.kind != "sqlite", "connect_args": timeouts.get(self.kind, {})}
        if url.drivername == "postgresql+psycopg":
            import_extra("psycopg", "postgres")

    @cached_property
    def storage(self) -> RDBStorage:
        # Optuna reads the URL as a format string.
        text = self.url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
        heartbeat: dict[str, Any] = {"heartbeat_interval": 1, "grace_period": self.lost_after}
        with self.locked():  # Two commands that make Optuna's tables at the same moment would both fail.
            return RDBStorage(text, self._options, heartbeat_stale_trial_callback=self.retry, **heartbeat)

    @cached_property
    def _engine(self) -> sqlalchemy.Engine:
        return sqlalchemy.create_engine(self.url, **self._options)

    def find(self, name: str) -> optuna.Study | None:
        """The study of that name, if there is one. Looking makes no file."""
        if self.kind == "sqlite" and not Path(str(self.url.database)).exists():
            return None
        is_there = name in optuna.get_all_study_names(self.storage)
        return optuna.load_study(study_name=name, storage=self.storage) if is_there else None

    @contextmanager
    def locked(self, study_id: int = 0) -> Iterator[None]:
        """Keep other commands out. Optuna has no way to count the trials and add one in a single step."""
        if self.kind == "sqlite":
            with FileLock(f"{self.url.database}.lock"):
                yield
            return
        with self._engine.begin() as connection:
            if self.kind == "postgresql":
                # A machine that vanishes must not hold the lock for ever.
                timeout = func.set_config("idle_in_transaction_session_timeout", f"{_SECONDS_TO_LOCK}s", True)
                connection.execute(select(timeout, func.pg_advisory_xact_lock(_LOCK_NUMBER, study_id)))
            yield

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the database's own errors into one line, with no chain of causes in which a password could show."""
        try:
            yield
        except (DBAPIError, NoSuchModuleError, optuna.exceptions.StorageInternalError) as error:
            cause = error.__cause__ if isinstance(error, optuna.exceptions.StorageInternalError) else error
            reason = str(getattr(cause, "orig", cause)).partition("\n")[0]
            secrets = [self.url.password, *(text for key, text in self.url.query.items() if "password" in key.lower())]
            for secret in filter(None, secrets):
                reason = reason.replace(str(secret), "***")
            advice = "Check --storage. The same command carries on from the trials that have finished."
            raise RuntimeError(f"Cannot use {self.shown}: {reason}. {advice}") from None

    def close(self) -> None:
        if "storage" in vars(self):
            self.storage.engine.dispose()
        if "_engine" in vars(self):
            self._engine.dispose()
