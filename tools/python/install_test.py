"""Each way to install runs the gate outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GATE = ["check", "--variant", "rmsnorm", "--dtype", "f32", "--cases", "20"]
KERNEL = """
def rmsnorm(x, weight, epsilon):
    return x / ((x * x).mean(-1, keepdims=True) + epsilon) ** 0.5 * weight
"""
USERS_KERNEL = ["--impl", "py:kernel.py:rmsnorm", "--arrays", "numpy"]


@pytest.fixture(autouse=True)
def _outside_the_checkout(_own_folder_and_python, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    (tmp_path / "kernel.py").write_text(KERNEL)


def test_cmake_install_needs_no_python_package_for_a_python_kernel(installed_prefix):
    for options in ([], USERS_KERNEL):
        subprocess.run([installed_prefix / "bin" / "attncheck", *GATE, *options], check=True)


@pytest.mark.peer
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_pip_installs_the_program_and_the_package(tmp_path, monkeypatch, way):
    monkeypatch.delenv("ATTNCHECK_PYTHON")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        subprocess.run(["venv/bin/pip", "wheel", ROOT], check=True)
        [source] = tmp_path.glob("attncheck-*.whl")
    subprocess.run(["venv/bin/pip", "install", source, "numpy"], check=True)

    subprocess.run(["venv/bin/attncheck", *GATE, *USERS_KERNEL], check=True)
    subprocess.run(["venv/bin/python", "-m", "attncheck", *GATE], check=True)
    script = """if True:
        import attncheck, kernel, numpy, pathlib
        assert attncheck.check(kernel.rmsnorm, arrays="numpy", dtype="f32").passed
        inputs = {"x": numpy.ones((2, 4), "f"), "weight": numpy.arange(4, dtype="f")}
        assert attncheck.compare("rmsnorm", inputs, attncheck.run("rmsnorm", inputs)).passed
        for name in ("py.typed", "include/attncheck.h", "lib/cmake/attncheck"):
            assert (pathlib.Path(attncheck.__file__).parent / name).exists()
    """
    subprocess.run(["venv/bin/python", "-c", script], check=True)


@pytest.mark.parametrize("is_ours", [True, False], ids=["environment.yml", "another environment"])
def test_setup_calls_apt_unless_the_conda_environment_has_the_libraries(tmp_path, is_ours):
    for name in ("apt-get", "dpkg-query", "sudo"):
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {name}.called\n")
        (tmp_path / name).chmod(0o755)
    if is_ours:
        (tmp_path / "include").mkdir()
        (tmp_path / "include/rapidcheck.h").touch()
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CONDA_PREFIX": str(tmp_path)}
    subprocess.run([ROOT / "tools/setup", "python3-dev"], env=variables, check=True)
    installers = {"apt-get.called", "sudo.called"} & {path.name for path in tmp_path.iterdir()}
    assert bool(installers) != is_ours


def test_cmake_names_the_command_that_installs_a_missing_library():
    without_cli11 = ["-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"]
    result = subprocess.run(["cmake", ROOT, *without_cli11], capture_output=True, text=True)
    assert result.returncode != 0
    assert "sudo apt-get install libcli11-dev" in result.stderr


def test_the_package_names_the_command_that_installs_a_missing_library(attncheck_program, tmp_path):
    shutil.copytree(ROOT / "tools/python/attncheck", "attncheck")
    program = tmp_path / "attncheck/bin/attncheck"
    program.parent.mkdir()
    # A version that no system has.
    program.write_bytes(re.sub(rb"libzip\.so\.\d", b"libzip.so.0", attncheck_program.read_bytes()))
    program.chmod(0o755)
    command = [sys.executable, "-m", "attncheck", "list"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "sudo apt-get install libzip-dev" in result.stderr
