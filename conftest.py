"""Fixtures for the tests that run the program."""

import os
import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(os.environ.get("ATTNCHECK_PROGRAM", Path(__file__).parent / "build" / "attncheck"))


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also run the tests marked peer")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("peer") and not config.getoption("--peers"):
            item.add_marker(pytest.mark.skip(reason="needs tools/test --peers"))


@pytest.fixture(scope="session")
def attncheck_program():
    return PROGRAM.absolute()


@pytest.fixture
def attncheck_cli(attncheck_program, tmp_path):
    def run(*arguments):
        command = [attncheck_program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run
