"""Which threads a search sees."""

from dataclasses import dataclass, field

from langchain_core.runnables import RunnableConfig

from langchain_hivemem.checkpoints.runs import SaverOptions
from langchain_hivemem.checkpoints.storage.queries import ThreadFilter
from langchain_hivemem.compat.runs import configurable_of
from langchain_hivemem.core.arguments import identifier, optional
from langchain_hivemem.core.scope import ANYONE, Anyone, thread_of


@dataclass(frozen=True)
class SearchScope:
    """The threads of a user and a history key, and a run's own. None matches only none."""

    user_id: str | Anyone | None = ANYONE
    history_key: str | Anyone | None = ANYONE
    own_thread: str | None = None
    only_own: bool = False
    narrowed: ThreadFilter = field(default_factory=ThreadFilter)
    """Leaves out every thread that it does not match, even the run's own."""
    is_operator: bool = False
    """No model reads the results, so they include what a failed run left unanswered."""

    @classmethod
    def of_run(
        cls, config: RunnableConfig | None, options: SaverOptions, *, links_visitors: bool
    ) -> "SearchScope":
        """Without `links_visitors`, the saver's own key opens no thread to a run with no user."""
        config = config or {}
        given = configurable_of(config).get("history_key")
        key = optional(identifier, given, "history_key") or options.history_key
        user_id = options.caller(config)
        has_key = given is not None or (links_visitors and key is not None)
        return cls(user_id, key, thread_of(config), only_own=user_id is None and not has_key)
