"""Opening a study's database, and keeping its password out of everything that we print or write."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from filelock import FileLock
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from sb3_arena.zoo.configs.classes import import_extra

_FORMS = "a .db file, sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
_SETUP_LOCK = 0x5B3A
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
    """Optuna's own tables, so optuna-dashboard and `optuna.load_study` read them."""

    def __init__(self, storage: str) -> None:
        self.url = url = parse_url(storage)
        self.kind = url.get_backend_name()
        self._secrets = [url.password, *(value for key, value in url.query.items() if "password" in key.lower())]
        #: The URL with no password and no query, which can hold another.
        self.shown = sqlalchemy.URL.create(url.drivername, url.username, None, url.host, url.port, url.database)
        self._options: dict[str, Any] = {"pool_pre_ping": self.kind != "sqlite", "connect_args": {}}
        if self.kind == "sqlite":
            self._options["connect_args"] = {"timeout": _SECONDS_TO_LOCK}
        elif self.kind == "postgresql":
            self._options["connect_args"] = {"connect_timeout": _SECONDS_TO_CONNECT}
        if url.drivername == "postgresql+psycopg":
            import_extra("psycopg", "postgres")

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the database's errors into one line, with no chain of causes in which a password could show."""
        try:
            yield
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            cause = error if isinstance(error, SQLAlchemyError) else error.__cause__
            reason = str(getattr(cause, "orig", cause)).partition("\n")[0]
            for secret in filter(None, self._secrets):
                reason = reason.replace(str(secret), "***")
            advice = "Check --storage. The same command carries on from the trials that have finished."
            raise RuntimeError(f"Cannot use {self.shown}: {reason}. {advice}") from None

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Keep other commands out. Two that make Optuna's tables at the same moment would both fail."""
        if self.kind == "sqlite":
            Path(str(self.url.database)).parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.url.database}.lock"):
                yield
        else:
            with sqlalchemy.create_engine(self.url, poolclass=sqlalchemy.NullPool, **self._options).begin() as session:
                if self.kind == "postgresql":
                    session.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")
                yield

    def open(self, lost_after: int, on_lost: Callable[[optuna.Study, optuna.trial.FrozenTrial], Any]) -> None:
        """`on_lost` is called for a trial that has had no heartbeat for `lost_after` seconds."""
        # Optuna reads the URL as a format string.
        text = self.url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            self.storage = optuna.storages.RDBStorage(
                text,
                self._options,
                heartbeat_interval=1,
                grace_period=lost_after,
                heartbeat_stale_trial_callback=on_lost,
            )

    @contextmanager
    def transaction(self, study_id: int) -> Iterator[None]:
        """Make the storage's calls one atomic step, which no other command on this study overlaps.

        On its own, Optuna commits each param and each report, which costs many times as much.
        """
        with self.storage.engine.begin() as connection:
            if self.kind == "postgresql":  # A machine that vanishes must not hold the lock for ever.
                connection.exec_driver_sql(f"SET LOCAL idle_in_transaction_session_timeout = '{_SECONDS_TO_LOCK}s'")
            connection.exec_driver_sql(f"UPDATE studies SET study_name = study_name WHERE study_id = {study_id:d}")
            self.storage.remove_session()
            self.storage.scoped_session(bind=connection)
            try:
                yield
            finally:
                self.storage.remove_session()

    def close(self) -> None:
        if hasattr(self, "storage"):
            self.storage.engine.dispose()
