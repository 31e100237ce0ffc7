# shellcheck shell=bash
# What the other scripts share. Sourced, never run.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=${STACK_HOME:-${TMPDIR:-/tmp}/segmill-stack}
export AWS_EC2_METADATA_DISABLED=true

fail() {
  echo "$*" >&2
  exit 1
}

# install_packages WHAT PACKAGE...: installs Debian packages where that needs no password, and otherwise names them.
install_packages() {
  local what=$1 as_root=()
  shift
  [ "$(id -u)" = 0 ] || as_root=(sudo -n)
  echo "installing $what" >&2
  { "${as_root[@]}" apt-get update && "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@"; } \
    >/dev/null 2>&1 || fail "$what is missing and could not be installed; on Debian, the package is $*"
}

# need COMMAND PACKAGE
need() {
  command -v "$1" >/dev/null || install_packages "$1" "$2"
}

need_rust() {
  command -v cargo >/dev/null || fail "cargo is missing: install Rust 1.95 or later, from https://rustup.rs"
  need cc build-essential
}

# need_python PACKAGE...: puts a virtual environment that has these first on the PATH.
need_python() {
  need python3 python3
  python3 -c 'import ensurepip' 2>/dev/null || install_packages "Python's venv" python3-venv
  [ -x "$home/python/bin/pip" ] || python3 -m venv "$home/python"
  "$home/python/bin/pip" install --quiet --disable-pip-version-check "$@"
  PATH=$home/python/bin:$PATH
}

# Stops this script's own stack when it ends, and clears one that an earlier, killed run left.
own_stack() {
  "$root/scripts/stack" down
  trap '"$root/scripts/stack" down' EXIT
}
