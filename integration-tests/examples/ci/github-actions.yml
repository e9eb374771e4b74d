# Copy to .github/workflows/webhooks.yml, and set two repository variables:
# HOOKPROOF_GIT, the URL of Hookproof's repository, and HOOKPROOF_REV, a commit of it.
name: Webhooks

on: [push, pull_request]

permissions:
  contents: read

jobs:
  webhooks:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      HOOKPROOF_GIT: ${{ vars.HOOKPROOF_GIT }}
      HOOKPROOF_REV: ${{ vars.HOOKPROOF_REV }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - id: wheel
        uses: actions/cache/restore@v6
        with:
          path: wheels
          key: hookproof-ubuntu-24.04-${{ runner.arch }}-${{ vars.HOOKPROOF_REV }}
      - name: Build Hookproof
        if: steps.wheel.outputs.cache-hit != 'true'
        env:
          RUSTUP_TOOLCHAIN: "1.100"
        run: |
          rustup toolchain install --profile minimal "$RUSTUP_TOOLCHAIN"
          pip wheel --no-deps --wheel-dir wheels "git+$HOOKPROOF_GIT@$HOOKPROOF_REV#subdirectory=proto/python"
      # actions/cache would save the wheel only if the tests pass.
      - if: steps.wheel.outputs.cache-hit != 'true'
        uses: actions/cache/save@v6
        with:
          path: wheels
          key: ${{ steps.wheel.outputs.cache-primary-key }}
      - name: Install Hookproof
        run: pip install wheels/hookproof-*.whl
      - name: Test with both daemons
        run: hookproof up -- pytest --junitxml reports/tests.xml
      - name: Audit the sender
        if: ${{ !cancelled() }}
        run: |
          mkdir -p reports
          hookproof audit contract.toml --junit reports/audit.xml --html reports/audit.html
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: webhook-reports
          path: reports
