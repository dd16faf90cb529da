import shutil

import pytest

from tests.commands.labelled import TRAINING, save_csv, ticket_rows
from tests.support import Pipeline, inside


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, model_folder):
    pipeline = Pipeline(folder := tmp_path_factory.mktemp("tickets"), model_folder)
    with inside(folder):
        save_csv("train.csv", ticket_rows(60))
        # In the order of their labels, and each fifth under a wrong one.
        rows = [row | {"Team": "sky"} if at % 5 == 0 else row for at, row in enumerate(ticket_rows(90)[60:])]
        save_csv("test.csv", sorted(rows, key=lambda row: row["Team"]))
        pipeline.run(*TRAINING)
    return folder


@pytest.fixture
def tickets(_trained, pipeline):
    """A project whose runs/a has learnt the teams of train.csv, and was scored by choice."""
    shutil.copytree(_trained, pipeline.folder, dirs_exist_ok=True)
    return pipeline


@pytest.fixture
def say(capsys):
    """Run a command, and return its status and what it printed to stdout and stderr."""
    from ftpipe.cli.main import main

    def run(command, *more):
        capsys.readouterr()
        return main([*command.split(), *map(str, more)]), *capsys.readouterr()

    return run
