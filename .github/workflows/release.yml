# Builds and verifies the portable wheel. For a tag such as v0.1.0, it also makes a release with it.
name: release
on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with: { persist-credentials: false }
      - uses: mamba-org/setup-micromamba@v3
        with: { micromamba-binary-path: ~/.local/bin/micromamba, init-shell: none }
      - run: tools/wheel dist
      - name: Require the tag to name the wheel's version
        if: ${{ github.ref_type == 'tag' }}
        run: ls dist/attncheck-"${GITHUB_REF_NAME#v}"-*.whl
      - name: Let bubblewrap make a root, and install GoogleTest for the example
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          sudo apt-get update && sudo apt-get install --yes libgtest-dev
      - run: tools/packaging/verify dist/*.whl
        env: { PIP_NO_CACHE_DIR: "1" } # PyTorch is large, and the disk is small
      - uses: actions/upload-artifact@v7
        with: { name: wheel, path: dist, if-no-files-found: error }

  release:
    needs: wheel
    if: ${{ github.ref_type == 'tag' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with: { name: wheel }
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
