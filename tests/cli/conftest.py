import sys

import pytest

from specialized_decode.cli import main


@pytest.fixture
def command(monkeypatch, capsys, recwarn):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["specialized-decode", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code or 0, *capsys.readouterr())

    return run
