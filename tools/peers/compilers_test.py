"""The functions by which attncheck knows that a library is compiling."""

import importlib
import inspect

import pytest
from attncheck._overseer import COMPILERS

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("module", COMPILERS)
def test_they_exist(module):
    pytest.importorskip(module.partition(".")[0])
    source = inspect.getsource(importlib.import_module(module))
    assert [name for name in COMPILERS[module] if f"def {name}(" not in source] == []
