"""The charts in the docs."""

from itertools import cycle

from matplotlib.figure import Figure

COLORS = ["#d98e04", "#3b6ea5", "#6aa38c", "#999999"]


def draw(results, path):
    """Draw the chart from the checkpoint benchmark's `Results` for each number of turns."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    size_axes, time_axes = figure.subplots(1, 2)
    turns = list(results)
    for name, color in zip(results[turns[0]].seconds, COLORS, strict=True):
        seconds = [results[n].seconds[name] for n in turns]
        megabytes = [results[n].sizes[name] / 1e6 for n in turns]
        for axes, values, unit in [(size_axes, megabytes, "MB"), (time_axes, seconds, "s")]:
            if any(values):
                axes.plot(turns, values, "o-", color=color, label=name)
                end = (turns[-1], values[-1])
                axes.annotate(f"  {values[-1]:,.1f} {unit}", end, color=color, va="center")
    size_axes.set(title="Size on disk", ylabel="MB (log scale)", yscale="log")
    time_axes.set(title="Total time", ylabel="seconds")
    for axes in (size_axes, time_axes):
        axes.set(xlabel="turns in one thread", xticks=turns, xlim=(0, turns[-1] * 1.2))
        axes.spines[["top", "right"]].set_visible(False)
    time_axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def draw_recall(curves, path):
    """Draw evidence against added tokens. `curves` has each set's `Outcome` for each budget."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, outcomes), color in zip(curves.items(), cycle([*COLORS, "#b5534c"])):
        tokens = [outcome.tokens for outcome in outcomes]
        axes.plot(tokens, [outcome.evidence for outcome in outcomes], "o-", color=color, label=name)
    axes.set(xlabel="tokens added to the prompt", ylabel="share of the evidence in the prompt")
    axes.set(xlim=(0, None), ylim=(0.5, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110, metadata={"Software": None})
