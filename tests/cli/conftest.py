import pytest

from jaxlogreg.cli import main
from tests.cli.samples import CSV_TEXT


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Write `text` to data.csv and run a command. Return its stdout, or on failure its stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(arguments, text=CSV_TEXT, exit_code=0):
        (tmp_path / "data.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        actual_code = main(arguments.split() if isinstance(arguments, str) else arguments)
        run_command.stdout, run_command.stderr = capsys.readouterr()
        assert actual_code == exit_code, run_command.stderr
        return run_command.stderr if exit_code else run_command.stdout

    return run_command
