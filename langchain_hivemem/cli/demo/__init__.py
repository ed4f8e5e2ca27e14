"""`hivemem demo`: an agent with all four kinds of memory works for ten simulated days."""

from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill
from typing import Annotated

import typer

from langchain_hivemem.cli import output

commands = typer.Typer()

_WIDTH = 79
_LEGEND = """
Each day the agent reopened its memory and started a new thread. Each figure is
read from that day's last request to the model.
  Replayed  earlier days in the prompt, with 7 days of lookback
  Tokens    the size of the messages, within a window of 12,000
  Without   the same for a scripted agent without this package, in one thread
  Pruned    screenshots that were left out
  Notes     notes that the question brought
  Recalled  messages that it brought, from before the lookback"""


@commands.command()
def demo(
    file: Annotated[
        Path | None,
        typer.Argument(
            exists=True, dir_okay=False, help="A text file. Default: Python's language reference."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="An OpenAI model. Default: a scripted one, with no key.")
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(help="A server that speaks OpenAI's API, for --model.")
    ] = None,
) -> None:
    """Watch an agent use all four kinds of memory for ten simulated days."""
    from langchain_hivemem.cli.demo import agent, days

    if base_url and not model:
        raise typer.BadParameter("name the server's model with --model", param_hint="--base-url")
    text = agent.read(file)
    driver = agent.openai_model(model, base_url) if model else agent.ScriptedModel()
    _say("Report", f"{file or 'the Python language reference'}, {len(text):,} characters")
    _say("Model", model or "scripted, so no key is needed; --model runs a real one")
    rows = []
    with TemporaryDirectory(prefix="hivemem-demo-") as folder, output.bar() as advance:
        story = days.Story(driver, Path(folder))
        for row in story.days(text):
            rows.append(row)
            advance("Working", len(rows), days.DAYS)
        scenes = {
            "A note outlives the conversation that it came from": story.note(),
            "A fact comes back after the lookback has passed": story.fact(),
            "A large table stays off the prompt, and its sum is exact": story.table(),
        }
    output.say("")
    output.show_table(rows)
    output.say(_LEGEND)
    for title, scene in scenes.items():
        output.say(f"\n{title}:")
        for speaker, line in scene:
            _say(f"  {speaker}", line)


def _say(label: str, text: str) -> None:
    indent = f"{label:12}"
    for line in text.splitlines():
        output.say(
            fill(
                line,
                _WIDTH,
                initial_indent=indent,
                subsequent_indent=" " * 12,
                break_on_hyphens=False,
            )
        )
        indent = " " * 12
