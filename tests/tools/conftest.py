import json

import pytest
from click.testing import CliRunner

from tensorkeep.cli.group import group


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli():
    """Runs a command and checks its exit code. Returns what it printed, parsed if that is JSON."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(group, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return run
