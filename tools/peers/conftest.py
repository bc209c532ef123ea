"""The gate on kernels from other projects. With -s, these tests print what docs/peers.md lists."""

import attncheck
import pytest


@pytest.fixture
def gate():
    def run(function, **options):
        defaults = {"variant": "softmax", "params": {"align": "top_left"}}
        report = attncheck.check(function, **defaults | options)
        print(report)
        return report

    return run
