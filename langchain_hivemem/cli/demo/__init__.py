"""`hivemem demo`: an agent with all four kinds of memory works for ten simulated days."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from langchain_hivemem.cli import output, progress

commands = typer.Typer()

_LEGEND = """
Each day the agent reopened its memory and started a new thread. Each figure is
read from the messages of that day's last request to the model.

  Replayed  earlier days in the prompt (checkpoints, with 7 days of lookback)
  Tokens    the size of the prompt (history, with a window of 8,000)
  Without   the same for a scripted agent without this package, in one thread
  Handle    what stands in for that day's report (task memory)
  Pruned    screenshots that were left out (history)
  Note      the first of the notes that were recalled (notes)"""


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
    from langchain_hivemem.cli.demo import days, models, report

    if base_url and not model:
        raise typer.BadParameter("name the server's model with --model", param_hint="--base-url")
    text = report.read(file)
    driver = models.openai_model(model, base_url) if model else models.ScriptedModel()
    output.say(f"Report: {file or 'the Python language reference'}, {len(text):,} characters")
    output.say(f"Model: {model or 'scripted, so no key is needed; --model runs a real one'}\n")
    rows = []
    with TemporaryDirectory(prefix="hivemem-demo-") as folder, progress.bar() as advance:
        for row in days.work(text, driver, Path(folder)):
            rows.append(row)
            advance("Working", len(rows), days.DAYS)
    output.show_table(rows)
    output.say(_LEGEND)
