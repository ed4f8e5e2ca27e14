from dataclasses import dataclass, field

import pytest

from langchain_hivemem import HiveSaver
from tests.checkpoints.graphs import CHANNELS, chat_graph, say, shown


@pytest.fixture(params=CHANNELS)
def channel(request):
    return request.param


@dataclass
class Chat:
    """A graph with two days of lookback, which opens a new saver for each call."""

    location: object
    clock: object
    channel: str
    durability: str
    seen: list = field(default_factory=list)

    def saver(self, **options):
        defaults = {"lookback_days": 2, "history_key": "news", "clock": self.clock}
        return HiveSaver(self.location, **defaults | options)

    @property
    def graph(self):
        return chat_graph(self.saver(), self.channel, self.seen)

    def say(self, text, config):
        return say(self.graph, text, config, durability=self.durability)

    def shown(self, config):
        return shown(self.graph, config)


@pytest.fixture(
    params=[("folder", "async"), ("folder", "exit"), ("postgres_url", "async")],
    ids="-".join,
)
def chat(request, clock, channel):
    fixture, durability = request.param
    return Chat(request.getfixturevalue(fixture), clock, channel, durability)
