import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import ALL_CAPABILITIES

from langchain_hivemem import HiveSaver


@pytest.mark.parametrize("options", [{}, {"lookback_days": 7, "history_key": "all"}], ids=str)
async def test_langgraphs_conformance_suite_passes(location, options):
    @checkpointer_test(name="HiveSaver")
    async def saver():
        with HiveSaver(location, **options) as opened:
            opened.delete_history("all")
            yield opened

    results = (await validate(saver)).results
    assert {name for name, result in results.items() if result.detected} == ALL_CAPABILITIES
    assert [failure for result in results.values() for failure in result.failures] == []
    assert sum(result.tests_passed for result in results.values()) >= 81
