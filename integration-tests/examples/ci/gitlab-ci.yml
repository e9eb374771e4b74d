# Copy to .gitlab-ci.yml, and set two CI/CD variables:
# HOOKPROOF_GIT, the URL of Hookproof's repository, and HOOKPROOF_REV, a commit of it.

.webhooks:
  image: rust:1.100-trixie
  cache:
    key: hookproof-$HOOKPROOF_REV
    paths: [wheels]
    # By default the wheel would be saved only if the job passes.
    when: always
  before_script:
    - apt-get update && apt-get install --yes --no-install-recommends python3-venv
    - python3 -m venv /tmp/venv && . /tmp/venv/bin/activate
    - ls wheels/hookproof-*.whl || pip wheel --no-deps --wheel-dir wheels "git+$HOOKPROOF_GIT@$HOOKPROOF_REV#subdirectory=proto/python"
    - pip install wheels/hookproof-*.whl
  artifacts:
    when: always
    paths: [reports]
    reports:
      junit: reports/*.xml

webhook-tests:
  extends: .webhooks
  script:
    - hookproof up -- pytest --junitxml reports/tests.xml

webhook-audit:
  extends: .webhooks
  script:
    - mkdir -p reports
    - hookproof audit contract.toml --junit reports/audit.xml --html reports/audit.html
