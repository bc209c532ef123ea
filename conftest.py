"""Fixtures for the tests that run the program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
PROGRAM = Path(os.environ.get("ATTNCHECK_PROGRAM", ROOT / "build" / "attncheck"))
# PyTorch's idle threads would spin on the cores that the gate needs. It reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="also run the tests marked peer")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("peer") and not config.getoption("--peers"):
            item.add_marker(pytest.mark.skip(reason="needs tools/test --peers"))


@pytest.fixture(scope="session")
def attncheck_program():
    return PROGRAM.absolute()


@pytest.fixture(autouse=True)
def _own_folder_and_python(tmp_path, monkeypatch):
    """Counterexamples stay out of the checkout, and kernels find this environment's packages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNCHECK_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "build" / "python"))


@pytest.fixture
def attncheck_cli(attncheck_program, tmp_path):
    def run(*arguments):
        command = [attncheck_program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")

    return run


@pytest.fixture(scope="session")
def installed_prefix(attncheck_program, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run(["cmake", "--install", attncheck_program.parent, "--prefix", prefix], check=True)
    return prefix


@pytest.fixture(scope="session")
def compile_library(installed_prefix):
    def run(source, library):
        strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        options = ["-O2", "-shared", "-fPIC", "-I", installed_prefix / "include", *strict]
        subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
        return library

    return run
