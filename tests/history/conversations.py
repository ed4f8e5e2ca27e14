"""Hypothesis strategies for window options, and for conversations with realistic defects."""

from itertools import count

from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages.tool import invalid_tool_call

from tests.history.samples import (
    HANDLE,
    calling,
    encoded,
    picture,
    replayed,
    server_call,
    server_result,
    spellings,
    thinking,
    tool_addition,
    words,
)

IMAGES = [
    spellings(picture(900, 600))["standard"],
    spellings(picture())["openai"],
    spellings(picture())["anthropic"],
    spellings(b"broken")["openai"],
    {"type": "image", "url": "https://example.com/cat.png"},
]
DOCUMENT = {
    "type": "file",
    "base64": encoded(b"%PDF" * 900),
    "mime_type": "application/pdf",
    "filename": "a.pdf",
}
PRESERVED = [
    [],
    [SystemMessage("Be brief.")],
    [SystemMessage("Be brief."), HumanMessage("An example?"), AIMessage("An example.")],
]

text = st.sampled_from([1, 3, 40]).map(words)
with_image = st.tuples(text, st.sampled_from(IMAGES)).map(
    lambda pair: [{"type": "text", "text": pair[0]}, pair[1]]
)
result = st.one_of(
    text, with_image, st.sampled_from(["", words(300), f"{words(4000)} {HANDLE}", [DOCUMENT]])
)


@st.composite
def tool_exchange(draw, numbers):
    ids = [f"call_{next(numbers)}" for _ in range(draw(st.integers(1, 3)))]
    call = calling(*ids, content=draw(st.sampled_from(["", "On it.", thinking().content])))
    if draw(st.integers(0, 7)) == 7:
        ids.append(f"call_{next(numbers)}")
        call.invalid_tool_calls = [invalid_tool_call(name="look", args="{oops", id=ids[-1])]
    answered = [id for id in draw(st.permutations(ids)) if draw(st.integers(0, 5)) < 5]
    return [call, *(ToolMessage(draw(result), tool_call_id=id) for id in answered)]


@st.composite
def server_exchange(draw, numbers):
    """Draw a server tool call whose result is in a later reply. Either one may be missing."""
    call_id = f"srvtoolu_{next(numbers)}"
    first, *results = draw(tool_exchange(numbers) | st.just([AIMessage("")]))
    last, *more = draw(tool_exchange(numbers) | st.just([AIMessage("")]))
    first = first.model_copy(update={"content": [server_call(call_id)]})
    last = last.model_copy(update={"content": [server_result(call_id)]})
    complete = [first, *results, last, *more]
    return draw(st.sampled_from([complete, complete, [first, *results], [last, *more]]))


@st.composite
def conversations(draw, claude=False):
    """Draw a conversation that can be sent to a model, so it does not end with a tool call.

    With `claude`, it also has the blocks that only Claude accepts.
    """
    numbers = count()
    system = st.sampled_from(["Be brief.", "Be kind.", words(30)]).map(SystemMessage)
    plain = st.one_of(text.map(AIMessage), st.builds(thinking))
    stray = st.one_of(system, plain, st.just(ToolMessage("late", tool_call_id="lost")))
    step = st.one_of(tool_exchange(numbers), st.lists(stray, max_size=2))
    if claude:
        skill = tool_exchange(numbers).map(
            lambda read: [*read, tool_addition(), AIMessage("Read.")]
        )
        step = st.one_of(step, server_exchange(numbers), skill)
    messages = draw(st.lists(system, max_size=2)) + draw(st.one_of(st.just([]), step))
    turns = draw(st.integers(1, 5))
    replayed_turns = draw(st.integers(0, turns - 1))
    for number in range(turns):
        turn = [HumanMessage(draw(st.one_of(text, with_image)), id=f"question {number}")]
        turn += [message for group in draw(st.lists(step, max_size=3)) for message in group]
        messages += replayed(turn, number + 1) if number < replayed_turns else turn
    if getattr(messages[-1], "tool_calls", None):
        messages.append(HumanMessage("Never mind.", id="last question"))
    return messages


options = st.fixed_dictionaries(
    {
        "capacity": st.none() | st.integers(3, 20),
        "max_tokens": st.none() | st.integers(1100, 4000),
        "preserve": st.sampled_from(PRESERVED),
        "keep_images": st.sampled_from([True, True, False]),
        "max_images": st.none() | st.integers(0, 3),
        "max_image_side": st.sampled_from([None, 32]),
        "start_on": st.sampled_from(["human", None]),
        "step": st.sampled_from([1, 1, 3, 8]),
    }
)
