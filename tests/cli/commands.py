"""Runs the command line in this process."""

from click.testing import CliRunner

from g4export.cli import main


def command(*arguments, code=0, typed=None):
    """Checks the exit status, and returns click's result. `typed` is the standard input."""
    result = CliRunner().invoke(main, list(map(str, arguments)), input=typed, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result
