# shellcheck shell=bash
# Installs what the scripts here depend on. Source it from the repository root.
# A function that starts with `need_` installs something that is missing, and fails if it cannot.

ROOT=$PWD
TESTS=$ROOT/integration-tests
TOOLS=$ROOT/target/tools
BUILD_DIRECTORY=${CARGO_TARGET_DIR:-$ROOT/target}
PATH=$TESTS/.venv/bin:$TESTS/node_modules/.bin:$TOOLS/bin:$ROOT/target/uv/bin:$PATH
export npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false

# Ends a suite that cannot run on this machine, and prints the reason. In CI that is a failure.
SKIPPED=77
skip_suite() {
  echo "SKIPPED $1" >&2
  [ -z "${CI:-}" ] || exit 1
  exit $SKIPPED
}

has_program() {
  command -v "$1" >/dev/null
}

# Installs Debian packages, if this user may do so without a password.
install_debian_packages() {
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo --non-interactive)
  has_program apt-get && "${as_root[@]}" true 2>/dev/null || return 1
  echo "installing $*" >&2
  if [ -z "${apt_is_updated:-}" ]; then
    "${as_root[@]}" apt-get update -qq || return 1
    apt_is_updated=true
  fi
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

install_conda_package() {
  local action=create
  [ ! -d "$TOOLS/conda-meta" ] || action=install
  has_program micromamba &&
    micromamba $action --quiet --yes --prefix "$TOOLS" --channel conda-forge "$1" >&2
}

# need_program PROGRAM [DEBIAN_PACKAGE]
need_program() {
  has_program "$1" || install_debian_packages "${2:-$1}"
}

# Programs that Debian does not package come from conda-forge.
need_conda_program() {
  has_program "$1" || install_conda_package "$1"
}

# Sets POSTGRES_BIN to the directory of initdb, which Debian keeps off PATH.
find_postgres() {
  local initdb
  for initdb in "${POSTGRES_BIN:-}/initdb" "$(command -v initdb)" /usr/lib/postgresql/*/bin/initdb; do
    if [ -x "$initdb" ]; then
      # A link on PATH may exist for initdb alone, so use the directory of its target.
      POSTGRES_BIN=$(dirname "$(realpath "$initdb")")
      export POSTGRES_BIN
      return
    fi
  done
  return 1
}

need_postgres() {
  find_postgres || { install_debian_packages postgresql && find_postgres; }
}

# Debian installs PgBouncer in /usr/sbin, which is not on every user's PATH.
need_pgbouncer() {
  PATH=$PATH:/usr/sbin
  need_program pgbouncer
}

# Before Debian 13, promtool is in the server's package, whose installation would start the server.
need_promtool() {
  need_program promtool 2>/dev/null && return
  has_program apt-get && mkdir -p "$TOOLS/bin" || return 1
  (
    cd "$TOOLS" && apt-get download -qq prometheus &&
      dpkg-deb --fsys-tarfile prometheus_*.deb | tar -x --strip-components 2 ./usr/bin/promtool &&
      rm prometheus_*.deb
  )
}

need_python() {
  need_program python3 && python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || return 1
  has_program uv && return
  python3 -m pip --version >/dev/null 2>&1 || install_debian_packages python3-pip || return 1
  python3 -m pip install --quiet --root-user-action ignore --target "$ROOT/target/uv" uv
}

need_node() {
  node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)' 2>/dev/null ||
    install_conda_package 'nodejs>=26'
}

# run_if_changed STAMP_FILE FUNCTION INPUT...
# Calls FUNCTION unless STAMP_FILE holds the checksum of the same inputs. The lock makes suites
# that start together share one call.
run_if_changed() {
  local stamp_file=$1 function=$2 checksum
  mkdir -p "$ROOT/target"
  {
    flock 9
    # The kits' builds write generated code to src/hookproof/v1 and _sync.
    checksum=$(find "${@:3}" \( -name __pycache__ -o -name _sync -o -path '*/src/hookproof/v1' \) -prune \
      -o -type f -exec cksum {} + | sort | cksum)
    if [ "$checksum" != "$(cat "$stamp_file" 2>/dev/null)" ]; then
      "$function" && echo "$checksum" >"$stamp_file"
    fi
  } 9>"$ROOT/target/$function.lock"
}

install_python_packages() {
  # --inexact keeps the kit, which is not in the lock file.
  uv sync --quiet --locked --inexact --project "$TESTS"
}

install_node_packages() {
  npm ci --loglevel error --prefix "$TESTS" >/dev/null &&
    npm ci --loglevel error --ignore-scripts --prefix "$ROOT/proto/node" >/dev/null
}

# need_dependency NAME: `python` and `node` include the locked packages. Other names are programs.
need_dependency() {
  case $1 in
    python) need_python && install_python_packages ;;
    node)
      need_node && run_if_changed "$TESTS/node_modules/.install-stamp" install_node_packages \
        "$TESTS/package-lock.json" "$ROOT/proto/node/package-lock.json"
      ;;
    postgres) need_postgres ;;
    pgbouncer) need_pgbouncer ;;
    promtool) need_promtool ;;
    actionlint | docker-compose | grpcurl) need_conda_program "$1" ;;
    chromium) [ -n "${CHROMIUM:-}" ] || need_program chromium ;;
    go) has_program go || install_conda_package go-nocgo || install_debian_packages golang-go ;;
    javac) need_program javac default-jdk-headless ;;
    java) need_program java default-jre-headless ;;
    pgrep) need_program pgrep procps ;;
    *) need_program "$1" ;;
  esac
}

# Prints the dependencies of a suite. `run` installs them while Cargo compiles.
list_dependencies() {
  case $1 in
    audit) echo python node curl redis-server ;;
    clock) echo python node curl jq redis-server go javac ruby ;;
    database) echo python node postgres openssl pgrep ;;
    docs) echo python node curl grpcurl jq ;;
    drill)
      echo python node curl
      [[ ! ${REAL_RECEIVERS:-} =~ all|dj-stripe ]] || echo postgres
      ;;
    node) echo python node openssl pgrep ;;
    packaging) echo python node curl actionlint docker-compose ;;
    host) echo strace faketime ;;
    page) echo node chromium curl openssl ;;
    postgres) echo postgres pgbouncer openssl ;;
    python) echo python openssl pgrep ;;
    telemetry) echo python node curl openssl promtool ;;
  esac
}

# Locates the binaries, and installs the suite's dependencies or skips the suite.
prepare_suite() {
  local dependency
  HOOKPROOF_BIN_DIR=$(realpath "${HOOKPROOF_BIN_DIR:-$BUILD_DIRECTORY/debug}")
  export HOOKPROOF_BIN_DIR
  unset HOOKPROOF_SENDER HOOKPROOF_VERIFIER HOOKPROOF_BINARY HOOKPROOF_TOKEN_FILE HOOKPROOF_CA_FILE
  for dependency in $(list_dependencies "$1"); do
    need_dependency "$dependency" || skip_suite "the $1 suite: $dependency could not be installed"
  done
}

build_python_kit() {
  HOOKPROOF_BINARY=$HOOKPROOF_BIN_DIR/hookproof uv pip install --quiet --python "$TESTS/.venv" \
    --no-cache --no-build-isolation --no-deps --reinstall "$ROOT/proto/python"
}

# Packs the kit as a user would. Its dependencies are already installed, from the lock file.
build_node_kit() {
  local kit=$ROOT/proto/node destination=$TESTS/node_modules/hookproof archive
  archive=$(cd "$kit" && HOOKPROOF_BINARY=$HOOKPROOF_BIN_DIR/hookproof npm pack --silent) &&
    rm -rf "$destination" && mkdir "$destination" &&
    tar --extract --file "$kit/$archive" --directory "$destination" --strip-components 1 &&
    ln -sf ../hookproof/bin/hookproof "$TESTS/node_modules/.bin/" &&
    rm "$kit/$archive"
}

# install_kit python|node: builds the kit if its sources or the binary changed.
install_kit() {
  local inputs=("$HOOKPROOF_BIN_DIR/hookproof" "$ROOT/proto/hookproof") output_directory
  case $1 in
    python) output_directory=$TESTS/.venv inputs+=("$ROOT"/proto/python/{src,build_steps,*.toml,*.py}) ;;
    node) output_directory=$TESTS/node_modules inputs+=("$ROOT"/proto/node/{src,scripts,*.json}) ;;
  esac
  run_if_changed "$output_directory/.kit-stamp" "build_$1_kit" "${inputs[@]}"
}

run_pytest() {
  pytest --config-file "$TESTS/pyproject.toml" --quiet --tb=short -p no:cacheprovider "$@"
}
