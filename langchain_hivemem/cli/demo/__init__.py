"""`hivemem demo`: an agent with all four kinds of memory works for ten simulated days."""

from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import fill
from typing import Annotated

import typer

from langchain_hivemem.cli import output

commands = typer.Typer()

_WIDTH = 79
_LABEL_WIDTH = 12
_LEGEND = """
Each day the agent reopened its memory and started a new thread. Each figure is
read from that day's last request to the model.
  Replayed  earlier days in the prompt, with 7 days of lookback
  Tokens    the size of the messages, within a window of 12,000
  Without   the same size for a scripted one-thread agent without this package
  Pruned    screenshots that were removed from the prompt
  Notes     notes that were added to the question
  Recalled  messages from before the lookback that were added to the question"""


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
        str | None, typer.Option(help="An OpenAI-compatible server, for --model.")
    ] = None,
) -> None:
    """Watch an agent use all four kinds of memory for ten simulated days."""
    from langchain_hivemem.cli.demo import agent, days

    if base_url and not model:
        raise typer.BadParameter("name the server's model with --model", param_hint="--base-url")
    report = agent.read_report(file)
    chat_model = agent.openai_model(model, base_url) if model else agent.ScriptedModel()
    _print_labelled(
        "Report", f"{file or 'the Python language reference'}, {len(report):,} characters"
    )
    _print_labelled("Model", model or "scripted, so no key is needed; --model runs a real one")
    rows = []
    with TemporaryDirectory(prefix="hivemem-demo-") as folder, output.bar() as advance:
        simulation = days.Simulation(chat_model, Path(folder))
        for row in simulation.run_days(report):
            rows.append(row)
            advance("Working", len(rows), days.DAYS)
        examples = {
            "An everyday question finds what was said in passing": simulation.everyday_example(),
            "When a fact changes, both statements are dated": simulation.changed_fact_example(),
            "What is forgotten is not recalled again": simulation.forgetting_example(),
            "A note from an earlier conversation is added to the prompt": simulation.note_example(),
            "A fact from before the lookback is recalled": simulation.recall_example(),
            "A large table is summed exactly, outside the prompt": simulation.table_example(),
        }
    output.say("")
    output.show_table(rows)
    output.say(_LEGEND)
    for title, transcript in examples.items():
        output.say(f"\n{title}:")
        for label, line in transcript:
            _print_labelled(f"  {label}", line)


def _print_labelled(label: str, text: str) -> None:
    """Print a label, and wrap the text in a column beside it."""
    indent = label.ljust(_LABEL_WIDTH)
    for line in text.splitlines():
        output.say(
            fill(
                line,
                _WIDTH,
                initial_indent=indent,
                subsequent_indent=" " * _LABEL_WIDTH,
                break_on_hyphens=False,
            )
        )
        indent = " " * _LABEL_WIDTH
