# Save as .github/workflows/attncheck.yml, and change the lines marked "yours".
name: attncheck
on: [push, pull_request]

env:
  # yours: the address of a release's wheel, or of one that tools/wheel has built
  WHEEL: https://github.com/OWNER/attncheck/releases/download/v0.1.0/attncheck-0.1.0-cp310-abi3-manylinux_2_28_x86_64.whl

jobs:
  check:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix: { shard: [1, 2, 3, 4] }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: { python-version: "3.12" }
      - run: pip install "$WHEEL" torch # yours: what the kernel needs
      - name: Check a shard # yours: the kernel and its options
        run: >
          attncheck check --impl py:kernel.py:attention --variant softmax --param align=top_left
          --shard ${{ matrix.shard }}/4 --report shard${{ matrix.shard }}.json
      - uses: actions/upload-artifact@v7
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
      - uses: actions/download-artifact@v8
        with: { merge-multiple: true }
      - uses: actions/setup-python@v7
        with: { python-version: "3.12" }
      - run: pip install "$WHEEL"
      - name: Merge the shards
        run: attncheck report shard*.json --markdown summary.md --html report.html
      - run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with: { name: report, path: report.html }
