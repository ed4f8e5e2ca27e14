"""Who is calling a stored history, and which sessions they may open."""

from dataclasses import dataclass, replace

from langchain_hivemem.compat.runs import current_config, is_history_wrapper, run_start
from langchain_hivemem.core.clock import machine_now
from langchain_hivemem.core.scope import user_of
from langchain_hivemem.errors import AccessError
from langchain_hivemem.history.queries import SessionRow


@dataclass(frozen=True)
class Caller:
    user_id: str | None
    is_user_given: bool
    """Whether the history was given the user, and did not only take it from a run."""
    began: int | None = None
    """When the run of a graph or a chain began. None outside one."""
    wraps_chain: bool = False
    """Whether it is `RunnableWithMessageHistory`, which reads before its chain and adds after."""

    @classmethod
    def current(cls, given: str | None) -> "Caller":
        config = current_config()
        in_run = user_of(config)
        if given and in_run and given != in_run:
            raise AccessError(
                f"this history has the user_id {given!r}, and the run {in_run!r}; "
                "create a history for the run's user"
            )
        began = None if config is None else run_start(config) or machine_now()
        return cls(given or in_run, given is not None, began, is_history_wrapper(config))

    def check(self, session: SessionRow) -> None:
        """Refuse another user's session.

        Code that names no user, outside a run, still opens a session that got its user from one.
        """
        is_operator = self.user_id is None and self.began is None and not session.is_user_given
        if session.user_id not in (None, self.user_id) and not is_operator:
            raise AccessError(
                f"the session {session.session_id!r} belongs to "
                + (
                    "another user; use another session_id"
                    if self.user_id
                    else "a user; pass user_id"
                )
            )

    def claim(self, session: SessionRow) -> SessionRow:
        """Return a session as this caller's write leaves it. A run claims only a new one."""
        if self.is_user_given or not session.key:
            return replace(session, user_id=self.user_id, is_user_given=int(self.is_user_given))
        return session
