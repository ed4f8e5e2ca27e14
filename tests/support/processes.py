"""Running the command line, and Python in a second process."""

import io
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from unittest import mock

from langchain_hivemem.cli import main

ROOT = Path(__file__).parents[2]


def start_python(code, *args, **options):
    """Start `code` in a new process that can import `tests`, with `args` in `sys.argv[1:]`."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, cwd=ROOT, **pipes | options)


def output_of(process):
    """Wait for a process to succeed, and return what it printed."""
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0, err
    return out


def run_python(code, *args, **options):
    return output_of(start_python(code, *args, **options))


def hivemem(*args, stdin=""):
    """Run the command's entry point in this process, to avoid the cost of starting Python."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    input_stream = io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8")
    argv, status = ["hivemem", *map(str, args)], 0
    with (
        mock.patch.multiple(sys, argv=argv, stdin=input_stream, stdout=out, stderr=err),
        warnings.catch_warnings(),
    ):
        try:
            main()
        except SystemExit as exit_request:
            status = exit_request.code
    printed = [stream.buffer.getvalue().decode() for stream in (out, err)]
    return subprocess.CompletedProcess(argv, status, *printed)
