"""`Hive.explain`: preparing a prompt as a run would, and reporting what went into it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage, HumanMessage

from langchain_hivemem.core.display import Listing
from langchain_hivemem.messages.tokens import count_tokens
from langchain_hivemem.prompt.pipeline import (
    Addition,
    AdditionText,
    Considered,
    Memory,
    PreparedPrompt,
    Prompt,
    Window,
    prepare_prompt,
)

_MAX_FOR_ONE_REASON = 15
_SHOWN_FOR_ONE_REASON = 3
_COLORS = {
    "tools and conversation": "#7f8c9b",
    "notes": "#e69f00",
    "recalled messages": "#0072b2",
    "unused": "#8882",
}


@dataclass(frozen=True)
class Explanation:
    """What memory would add to a question, and why. Jupyter shows it as a bar and a table."""

    question: str
    text: str
    """The notes and messages that would follow the question in the prompt."""
    candidates: Listing[Considered]
    """The best matches, including those that were left out, by falling score."""
    tokens: Mapping[str, int]
    """How the prompt's token budget would be spent."""

    def describe_tokens(self) -> str:
        parts = ", ".join(f"{name} {count:,}" for name, count in self.tokens.items())
        return f"Of {sum(self.tokens.values()):,} tokens: {parts}"

    def _repr_html_(self) -> str:
        def swatch(name: str, style: str) -> str:
            return f'<span style="background:{_COLORS[name]};{style}"></span>'

        bar = "".join(swatch(name, f"flex:{count} 0 0") for name, count in self.tokens.items())
        legend = " &ensp; ".join(
            f"{swatch(name, 'display:inline-block;width:.8em;height:.8em')} {name} {count:,}"
            for name, count in self.tokens.items()
        )
        best = _best(self.candidates, _SHOWN_FOR_ONE_REASON)
        shown = Listing(sorted(best, key=lambda candidate: not candidate.included))
        table = shown._repr_html_() or "<p>There is no message or note to recall.</p>"
        if rest := len(self.candidates) - len(shown):
            table += f"<p><code>candidates</code> has {rest} more, left out for these reasons.</p>"
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.question[:300])}</b></p>"
            f'<div role="img" aria-label="{self.describe_tokens()}"'
            f' style="display:flex;height:1.2em;max-width:48em">{bar}</div>'
            f"<p>Tokens: {legend}</p>{table}</div>"
        )


def _best(candidates: Sequence[Considered], for_one_reason: int) -> Iterator[Considered]:
    """Yield all that are included, and the best that each reason leaves out, by falling score."""
    counts = Counter[object]()
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        counts[group := (candidate.kind, candidate.reason)] += 1
        if candidate.included or counts[group] <= for_one_reason:
            yield candidate


@dataclass
class _RecordingWindow:
    """A window that keeps the last text that each addition gave it."""

    window: Window
    saves_state: bool = False
    texts: dict[str, AdditionText] = field(default_factory=dict)

    def fit(self, prompt: Prompt) -> PreparedPrompt:
        return self.window.fit(replace(prompt, additions=[*map(self._record, prompt.additions)]))

    def _record(self, addition: Addition) -> Addition:
        def render(kept: Sequence[BaseMessage], max_tokens: int) -> AdditionText:
            text = self.texts[addition.name] = addition.render(kept, max_tokens)
            return text

        return replace(addition, render=render)


def explain(
    memory: Memory,
    window: Window,
    question: str,
    *,
    earlier: Sequence[BaseMessage],
    window_state: Mapping[str, Any] | None,
    tools: Sequence[Any],
    max_tokens: int,
) -> Explanation:
    """Explain the prompt for a question that follows `earlier`, for the current config's caller."""
    messages = [*earlier, HumanMessage(question, id=str(uuid4()))]
    prompt = Prompt(messages, messages, tools=tools, window_state=window_state, is_explained=True)
    recording = _RecordingWindow(window)
    report = prepare_prompt(replace(memory, window=recording), prompt).report or {}
    notes, recalled = (recording.texts.get(name, AdditionText()) for name in ("notes", "recalled"))
    added = {"notes": count_tokens(notes.text), "recalled messages": count_tokens(recalled.text)}
    return Explanation(
        question=question,
        text="\n\n".join(filter(None, [notes.text, recalled.text])),
        candidates=Listing(_best([*notes.considered, *recalled.considered], _MAX_FOR_ONE_REASON)),
        tokens={
            "tools and conversation": max(report["tokens"] - sum(added.values()), 0),
            **added,
            "unused": max(max_tokens - report["tokens"], 0),
        },
    )
