# Save as .github/workflows/attncheck.yml, and change the lines marked "yours".
name: attncheck
on: [push, pull_request]

jobs:
  wheel:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          repository: OWNER/attncheck # yours: where you get attncheck from
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: tools/setup
      - run: pip wheel . --wheel-dir dist -C cmake.define.ATTNCHECK_CUDA=OFF
      - run: cp tools/setup dist/
      - uses: actions/upload-artifact@v4
        with: { name: wheel, path: dist }

  check:
    needs: wheel
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: { shard: [1, 2, 3, 4] }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: { name: wheel, path: dist }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: bash dist/setup && pip install dist/*.whl torch # yours: what the kernel needs
      - name: Check a shard # yours: the kernel and its options
        run: >
          attncheck check --impl py:kernel.py:attention --variant softmax --param align=top_left
          --shard ${{ matrix.shard }}/4 --report shard${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard${{ matrix.shard }}
          path: |
            shard*.json
            failures/

  report:
    needs: check
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/download-artifact@v4
        with: { merge-multiple: true }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: bash setup && pip install ./*.whl
      - name: Merge the shards
        run: attncheck report shard*.json --markdown summary.md --html report.html
      - run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: report, path: report.html }
