"""What `HiveSaver.threads` returns."""

from dataclasses import asdict, dataclass
from datetime import datetime

from langchain_hivemem.core.display import Displayed


@dataclass(frozen=True)
class ThreadSummary(Displayed):
    thread_id: str
    history_key: str | None
    user_id: str | None
    created_at: datetime
    updated_at: datetime

    def _cells(self) -> dict[str, object]:
        return asdict(self)
