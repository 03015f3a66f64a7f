# shellcheck shell=bash
# What the scripts share. Sourcing this moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

# Outside the checkout, so that a fresh clone finds what an earlier one left.
export BLOCKMAP_CACHE=${BLOCKMAP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/blockmap}
# A script that builds in another folder names it before it sources this file.
BUILD=${build_folder:-build}

BUILD_PACKAGES=(
  g++ cmake ninja-build ccache libprotobuf-dev protobuf-compiler libabsl-dev nlohmann-json3-dev
  libcli11-dev libxxhash-dev libgtest-dev libgmock-dev libhwy-dev libeigen3-dev libssl-dev
  libasio-dev libgoogle-glog-dev libunwind-dev libutfcpp-dev prometheus-cpp-dev pkg-config
)
PYTHON_PACKAGES=(python3 python3-dev python3-venv)
# shellcheck disable=SC2034
LINT_PACKAGES=(git clang-format clang-tidy shellcheck)
PYTEST=pytest==9.2.0
CONDA_TOOLS=$BLOCKMAP_CACHE/conda/bin
# `conda` is often a function of the user's shell, and then only these variables lead to it.
CONDA=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | head -n 1) || :

is_debian_12() {
  grep -qsx 'ID=debian' /etc/os-release && grep -qsx 'VERSION_ID="12"' /etc/os-release
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]
}

can_use_apt() {
  local package
  is_debian_12 || return
  if ((EUID == 0)) || [[ " $(id -Gn) " == *" sudo "* ]]; then return; fi
  for package in "${BUILD_PACKAGES[@]}"; do
    is_installed "$package" || sudo -n -l apt-get &>/dev/null || return
  done
}

is_configured_with_conda() { grep -qsF "=$CONDA_TOOLS/c++" "$BUILD/CMakeCache.txt"; }

# Where the compiler and the libraries come from. A build folder keeps the choice.
default_toolchain() {
  if is_configured_with_conda; then
    echo conda
  elif [[ -n $CONDA && ! -f $BUILD/build.ninja ]] && ! can_use_apt; then
    echo conda
  elif is_debian_12; then
    echo apt
  else
    echo own
  fi
}

# An active conda environment may bring a compiler, and flags that lead to its own libraries.
leave_conda_compiler() {
  local compiler
  compiler=$(type -P "${CXX:-c++}") || return 0
  if [[ -d ${compiler%/bin/*}/conda-meta ]]; then
    unset CC CXX CFLAGS CPPFLAGS CXXFLAGS LDFLAGS CMAKE_PREFIX_PATH
    PATH=/usr/bin:$PATH
  fi
}

TOOLCHAIN=${BLOCKMAP_TOOLCHAIN:-$(default_toolchain)}
PYTHON_TOOLS=$BLOCKMAP_CACHE/python/bin
case $TOOLCHAIN in
  apt) leave_conda_compiler ;;
  conda)
    leave_conda_compiler
    export PATH=$CONDA_TOOLS:$PATH CXX=$CONDA_TOOLS/c++
    PYTHON_TOOLS=$BLOCKMAP_CACHE/conda-python/bin # That compiler cannot use the system's Python.
    ;;
  own) ;;
  *)
    echo "BLOCKMAP_TOOLCHAIN is '$TOOLCHAIN'; it must be apt, conda or own" >&2
    exit 2
    ;;
esac
if [[ -f $BUILD/build.ninja && $TOOLCHAIN != own ]]; then
  if is_configured_with_conda; then configured=conda; else configured=apt; fi
  if [[ $configured != "$TOOLCHAIN" ]]; then
    echo "$BUILD/ was made with another toolchain than $TOOLCHAIN; delete it first" >&2
    exit 2
  fi
fi

# Installs those of the given Debian packages that are missing. With another toolchain it only names
# them and goes on, since they may be there under other names.
require_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    if ! is_installed "$package"; then missing+=("$package"); fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  if [[ $TOOLCHAIN != apt ]]; then
    echo "If the next step fails, install your system's equivalents of these Debian packages:" \
      "${missing[*]}" >&2
    return
  fi
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Packages are missing and there is no sudo. As root, run:" \
        "apt-get update && apt-get install ${missing[*]}" >&2
      echo "Or put micromamba, mamba or conda on the PATH, which need no root." >&2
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
  if [[ $TOOLCHAIN == apt && ! -e $policy ]]; then
    trap 'rm -f "$policy"' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
  fi
  require_packages "${packages[@]}"
  if [[ $TOOLCHAIN == apt ]] && command -v systemctl >/dev/null; then
    systemctl --quiet disable "${services[@]}" >&2
  fi
)

# create_conda FOLDER PACKAGE...
create_conda() {
  if [[ -z $CONDA ]]; then
    echo "Cannot make $1: put micromamba, mamba or conda on the PATH" >&2
    return 1
  fi
  "$CONDA" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# require_conda_packages FOLDER PACKAGE...: makes an environment of these, unless it is there.
require_conda_packages() (
  local folder=$1
  shift
  mkdir -p "$(dirname "$folder")"
  exec 9>"$folder.lock"
  flock 9
  if [[ $(cat "$folder/pins" 2>/dev/null) == "$*" ]]; then exit; fi
  echo "Installing $* in $folder" >&2
  rm -rf "$folder"
  create_conda "$folder" "$@" >&2
  echo "$*" >"$folder/pins"
)

# Installs the compiler and the libraries. The user's own conda environments are left as they are.
require_toolchain() {
  local packages
  case $TOOLCHAIN in
    apt) require_packages "${BUILD_PACKAGES[@]}" ;;
    conda)
      mapfile -t packages < <(grep -v '^#' scripts/conda-packages.txt)
      # Debian 12's Python, for which all pinned Python packages have wheels.
      require_conda_packages "${CONDA_TOOLS%/bin}" "${packages[@]}" python=3.11
      ;;
    own)
      if [[ -z ${BLOCKMAP_TOOLCHAIN:-} && ! -f $BUILD/build.ninja ]]; then
        echo "This is not Debian 12, and there is no micromamba, mamba or conda, so nothing is" \
          "installed for you. If the next step fails, put one of these on the PATH, or install" \
          "your system's equivalents of: ${BUILD_PACKAGES[*]}" >&2
      fi
      ;;
  esac
}

# Scripts may run side by side, and must take turns in the build folder.
cmake_in_turn() {
  mkdir -p "$BUILD" && CMAKE_GENERATOR=Ninja flock --close "$BUILD" cmake "$@" >&2
}

configure() {
  # A first attempt that failed has left behind what it found, perhaps from another toolchain.
  if [[ ! -f $BUILD/build.ninja ]]; then set -- --fresh "$@"; fi
  cmake_in_turn -S . -B "$BUILD" --log-level=WARNING "$@"
}

builds_python() { grep -qsF "=$PYTHON_TOOLS/python" "$BUILD/CMakeCache.txt"; }

# From now on the build folder has the Python package too.
enable_python() {
  require_toolchain
  require_python_tools
  builds_python || configure -DBLOCKMAP_PYTHON=ON "-DPython_EXECUTABLE=$PYTHON_TOOLS/python"
}

# Builds the given CMake targets.
build_targets() {
  local options
  require_toolchain
  read -ra options <<<"${BLOCKMAP_CMAKE_OPTIONS:-}"
  if builds_python; then require_python_tools; fi # The cache may have been deleted.
  if [[ ! -f $BUILD/build.ninja ]] || ((${#options[@]} > 0)); then configure "${options[@]}"; fi
  cmake_in_turn --build "$BUILD" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target "$@"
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
  case $TOOLCHAIN in
    apt) require_packages "${PYTHON_PACKAGES[@]}" ;;
    conda) require_toolchain ;;
  esac
  require_environment "${PYTHON_TOOLS%/bin}" create_venv nanobind==3.1.0 numpy==2.4.6 "$PYTEST" \
    ruff==0.17.8 mypy==2.5.0 scikit-build-core==1.2.1 auditwheel==6.8.2 patchelf==0.19.3.0
}

# require_paddle VERSION
require_paddle() {
  require_environment "$BLOCKMAP_CACHE/paddle$1" create_venv "paddlepaddle==$1" numpy==2.4.6 \
    safetensors==0.8.0 setuptools "$PYTEST"
}

create_python37() { create_conda "$1" pip python=3.7; }
# A third of the size of PyPI's, which comes with CUDA. Its Python must be the extension's.
create_torch_at() {
  create_conda "$1" "python=$(python3 -c 'import sysconfig as s; print(s.get_python_version())')" \
    pip "pytorch-cpu=$2"
}
create_torch() { create_torch_at "$1" 2.13; }
create_oldest_torch() { create_torch_at "$1" 2.3; }

require_oldest_torch() {
  require_environment "$BLOCKMAP_CACHE/oldest-torch" create_oldest_torch numpy "$PYTEST"
}

# TorchRec asks for the build of FBGEMM that needs CUDA, so it goes in without its requirements.
create_torchrec() {
  require_torch
  "$BLOCKMAP_CACHE/torch/bin/python" -m venv --system-site-packages "$1"
  PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install --quiet --no-compile --no-deps \
    torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0
}

require_torchrec() {
  require_environment "$BLOCKMAP_CACHE/torchrec" create_torchrec tensordict==0.16.2 \
    torchmetrics==1.0.3 tqdm==4.70.2 pyre-extensions==0.0.32
}

require_torch() {
  require_environment "$BLOCKMAP_CACHE/torch" create_torch numpy torchdata==0.11.0 "$PYTEST"
}

create_over_torch() { "$BLOCKMAP_CACHE/torch/bin/python" -m venv --system-site-packages "$1"; }

# Apart from PyTorch's own environment, whose tests show that the package needs none of these.
require_libraries() {
  require_torch
  require_environment "$BLOCKMAP_CACHE/libraries" create_over_torch transformers==5.27.1 \
    accelerate==1.16.0 lightning==2.6.6 torch-rechub==0.9.0 safetensors==0.8.0 onnx==1.24.0 \
    onnxruntime==1.32.0 onnxscript==0.7.2 tensorboard==2.22.0
}

# Not Debian's, which would start a daemon on every address.
require_prometheus() { require_conda_packages "$BLOCKMAP_CACHE/prometheus" prometheus=2.34.0; }

require_paddle18() {
  require_environment "$BLOCKMAP_CACHE/paddle18" create_python37 paddlepaddle==1.8.5 \
    protobuf==3.20.3 pytest==7.4.4
}

require_kubernetes() {
  require_conda_packages "$BLOCKMAP_CACHE/kubernetes" kubernetes-server=1.34.3 \
    kubernetes-client=1.34.3 etcd=3.4.16
}
