# shellcheck shell=bash
# What the scripts share. Sourcing this moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

# Outside the checkout, so that a fresh clone finds what an earlier one left.
export BLOCKMAP_CACHE=${BLOCKMAP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/blockmap}

BUILD_PACKAGES=(
  g++ cmake ninja-build ccache libprotobuf-dev protobuf-compiler libabsl-dev nlohmann-json3-dev
  libcli11-dev libxxhash-dev libgtest-dev libgmock-dev libgrpc++-dev protobuf-compiler-grpc
  libhwy-dev libeigen3-dev libssl-dev libasio-dev libgoogle-glog-dev libunwind-dev pkg-config
)
PYTHON_PACKAGES=(python3 python3-dev python3-venv)
# shellcheck disable=SC2034
LINT_PACKAGES=(git clang-format clang-tidy shellcheck)
PYTEST=pytest==9.2.0
PYTHON_TOOLS=$BLOCKMAP_CACHE/python/bin

is_debian_12() {
  grep -qsx 'ID=debian' /etc/os-release && grep -qsx 'VERSION_ID="12"' /etc/os-release
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
}

# Installs those of the given packages that are missing. On another system it only names them and
# goes on, since they may be there under other names.
require_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    if ! is_installed "$package"; then missing+=("$package"); fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  if ! is_debian_12; then
    echo "This is not Debian 12, so nothing is installed for you. If the next step fails," \
      "install your system's equivalents of: ${missing[*]}" >&2
    return
  fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing and there is no sudo. As root, run:" \
        "apt-get update && apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# require_idle_servers PACKAGE:SERVICE...: as root, installs those that are missing so that their
# services start neither now nor at the next boot. Those that were there are left as they are.
require_idle_servers() (
  local server policy=/usr/sbin/policy-rc.d packages=() services=()
  for server in "$@"; do
    if ! is_installed "${server%:*}"; then packages+=("${server%:*}") services+=("${server#*:}"); fi
  done
  if ((${#packages[@]} == 0)); then exit; fi
  if is_debian_12 && [[ ! -e $policy ]]; then
    trap 'rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
  fi
  require_packages "${packages[@]}"
  if is_debian_12 && command -v systemctl >/dev/null; then
    systemctl --quiet disable "${services[@]}" >&2
  fi
)

# Scripts may run side by side, and must take turns in build/.
cmake_in_turn() { mkdir -p build && CMAKE_GENERATOR=Ninja flock --close build cmake "$@" >&2; }

configure() { cmake_in_turn -S . -B build --log-level=WARNING "$@"; }

builds_python() { grep -qsF "=$PYTHON_TOOLS/python" build/CMakeCache.txt; }

# From now on build/ has the Python package too.
enable_python() {
  require_packages "${BUILD_PACKAGES[@]}"
  require_python_tools
  builds_python || configure -DBLOCKMAP_PYTHON=ON "-DPython_EXECUTABLE=$PYTHON_TOOLS/python"
}

# Builds the given CMake targets in build/.
build_targets() {
  local options
  require_packages "${BUILD_PACKAGES[@]}"
  read -ra options <<<"${BLOCKMAP_CMAKE_OPTIONS:-}"
  if builds_python; then require_python_tools; fi # The cache may have been deleted.
  if [[ ! -f build/build.ninja ]] || ((${#options[@]} > 0)); then configure "${options[@]}"; fi
  cmake_in_turn --build build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@"
}

create_venv() { python3 -m venv "$1"; }

# require_environment FOLDER CREATE PIN...: unless an earlier call finished the job with the same
# pins, runs the function CREATE to make a Python environment in FOLDER and installs them there.
require_environment() {
  local folder=$1 create=$2
  shift 2
  mkdir -p "$(dirname "$folder")"
  (
    flock 9
    if [[ -x $folder/bin/python && $(cat "$folder/pins" 2>/dev/null) == "$*" ]]; then exit; fi
    echo "Installing $* in $folder" >&2
    rm -rf "$folder"
    "$create" "$folder" >&2
    # Python compiles what it imports, which is a small part of a framework.
    PIP_ROOT_USER_ACTION=ignore "$folder/bin/python" -m pip install --quiet --no-compile "$@" >&2
    echo "$*" >"$folder/pins"
  ) 9>"$folder.lock"
}

# What builds, tests and lints the Python package.
require_python_tools() {
  require_packages "${PYTHON_PACKAGES[@]}"
  require_environment "${PYTHON_TOOLS%/bin}" create_venv nanobind==3.1.0 numpy==2.4.6 "$PYTEST" \
    ruff==0.17.8 mypy==2.5.0 scikit-build-core==1.2.1 auditwheel==6.8.2 patchelf==0.19.3.0
}

# require_paddle VERSION
require_paddle() {
  require_environment "$BLOCKMAP_CACHE/paddle$1" create_venv "paddlepaddle==$1" numpy==2.4.6 \
    safetensors==0.8.0 setuptools "$PYTEST"
}

# create_conda FOLDER PACKAGE...
create_conda() { micromamba create --yes --quiet -p "$1" -c conda-forge pip "${@:2}"; }
create_python37() { create_conda "$1" python=3.7; }
# A third of the size of PyPI's, which comes with CUDA. Its Python must be the extension's.
create_torch() {
  create_conda "$1" "python=$(python3 -c 'import sysconfig as s; print(s.get_python_version())')" \
    pytorch-cpu=2.13
}

require_torch() {
  require_environment "$BLOCKMAP_CACHE/torch" create_torch numpy torchdata==0.11.0 "$PYTEST"
}

require_paddle18() {
  require_environment "$BLOCKMAP_CACHE/paddle18" create_python37 paddlepaddle==1.8.5 \
    protobuf==3.20.3 pytest==7.4.4
}

require_kubernetes() (
  local folder=$BLOCKMAP_CACHE/kubernetes
  local pins=(kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16)
  mkdir -p "$BLOCKMAP_CACHE"
  exec 9>"$folder.lock"
  flock 9
  if [[ $(cat "$folder/pins" 2>/dev/null) == "${pins[*]}" ]]; then exit; fi
  echo "Installing ${pins[*]} in $folder" >&2
  rm -rf "$folder"
  micromamba create --yes --quiet -p "$folder" -c conda-forge "${pins[@]}" >&2
  echo "${pins[*]}" >"$folder/pins"
)
