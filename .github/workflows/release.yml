# Builds and tests the wheels on each system, and attaches them to a draft release of the tag.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Run the native same-bits tests
        shell: bash
        run: |
          options=(-DCMAKE_BUILD_TYPE=Release -DOCTAVO_MODULE=OFF -DOCTAVO_NATIVE_TESTS=ON)
          if [ "$RUNNER_OS" = Windows ]; then options+=(-T ClangCL); fi
          cmake -B build/native "${options[@]}"
          cmake --build build/native --config Release --parallel 4
          ctest --test-dir build/native --build-config Release --no-tests=error --verbose
      - name: Build each wheel, and run tests/systems on it
        run: |
          python -m pip install "cibuildwheel>=4.4,<5"
          python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v5
        with:
          name: sdist
          path: dist/*.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --generate-notes --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
