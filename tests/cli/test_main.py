"""Which exceptions the command line reports as a message, and which keep their traceback."""

import pytest

from calibration_artifacts.errors import UserError
from groundsteer.cli import main, profile


def run_failing_command(monkeypatch, error):
    def raise_error(args):
        raise error

    monkeypatch.setattr(profile, "list_profiles", raise_error)
    main(["profile", "list"])


@pytest.mark.parametrize("error_type", [UserError, OSError])
def test_a_user_error_or_os_error_exits_with_its_message(monkeypatch, error_type):
    with pytest.raises(SystemExit, match=r"^groundsteer: invalid input$"):
        run_failing_command(monkeypatch, error_type("invalid input"))


def test_any_other_value_error_propagates(monkeypatch):
    with pytest.raises(ValueError, match="internal bug"):
        run_failing_command(monkeypatch, ValueError("internal bug"))


@pytest.mark.parametrize(
    "command",
    ["serve", "run-batch", "calibrate", "evaluate"]
    + [f"profile {action}" for action in ("list", "show", "train", "import", "export")],
)
def test_each_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit) as error:
        main([*command.split(), "--help"])
    assert error.value.code == 0 and f"groundsteer {command}" in capsys.readouterr().out
