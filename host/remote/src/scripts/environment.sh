# Usage: (resolve | install)
# Installs a node's Python environment with uv. $node, $root, $cluster, $uv_version, $uv_wheels and $uv_downloader are set before this.
#
# `resolve` turns the request in $node/request into exact versions in $node/lock. `install` builds what the lock says,
# and writes its directory to $node/environment. Both exit with 97 where there is no uv and it cannot be downloaded.
set -o pipefail
lock=$node/lock request=$node/request
unset VIRTUAL_ENV CONDA_PREFIX PYTHONPATH PYTHONWARNINGS UV_PYTHON UV_SYSTEM_PYTHON UV_PROJECT_ENVIRONMENT
# The environment that is being replaced is no source of Python or uv.
read -r active 2>/dev/null <"$node/environment" && PATH=${PATH//"$active/bin:"/}
export UV_NO_PROGRESS=1 NO_COLOR=1 UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-$root/python} UV_CACHE_DIR=${UV_CACHE_DIR:-$root/cache}
mkdir -p "$root/environments" "$root/uv" || exit

# The node's own variables win over those of the machine that launched the cluster.
[ -e "$node/index-variables" ] && while IFS= read -r -d '' pair; do
  name=${pair%%=*}
  [ -n "${!name-}" ] || export "$pair"
done <"$node/index-variables"

download_uv() {
  local machine wheel hash
  case ${UV_OFFLINE-} in '' | 0 | false) ;; *) return 1 ;; esac
  read -r machine wheel hash < <(grep "^$(uname -s)-$(uname -m) " <<<"$uv_wheels") && command -v python3 >/dev/null || return
  python3 -c "$uv_downloader" "$wheel" "$hash" "$uv"
}

find_uv() {
  uv=$root/uv/uv-$uv_version-$(uname -m)
  [ -x "$uv" ] && return
  if uv export --help &>/dev/null; then uv=$(command -v uv); else download_uv || exit 97; fi
}

version_of() { "$1/bin/python" -c 'import platform; print(platform.python_version())'; }

# Makes $request/venv, with a Python that suits the project if there is one.
try_python() { # [VERSION]
  rm -rf venv
  if [ -d project ]; then
    (cd project && "$uv" venv --quiet ${1:+--python "$1"} ../venv &&
      UV_PROJECT_ENVIRONMENT=../venv "$uv" sync --quiet --frozen --dry-run --no-install-workspace --python ../venv)
  else
    "$uv" venv --quiet --no-project ${1:+--python "$1"} venv
  fi
}

resolve() {
  local preferred
  cd "$request" || exit
  if cmp -s digest "$lock/digest"; then
    cd && rm -rf "$request"
    return
  fi
  find_uv
  # An earlier lock's versions stay wherever the new request allows them.
  preferred=$(cut -d . -f 1,2 "$lock/python" 2>/dev/null || cat preferred-python 2>/dev/null)
  if [ -s python ]; then
    try_python "$(<python)" || exit
  else
    { [ -n "$preferred" ] && try_python "$preferred"; } || try_python || exit
  fi
  version_of venv >python || exit
  { cat "$lock/pins.txt" || cat preferred.txt; } 2>/dev/null | grep -v ^- >resolved.txt
  : >>constraints.txt
  if [ -d project ]; then
    (cd project && "$uv" export --quiet --frozen --no-hashes --no-emit-workspace --python ../venv) |
      grep -E '^[A-Za-z0-9._-]+==' >>constraints.txt
  fi
  "$uv" pip compile --quiet --no-header --no-annotate --python venv \
    --constraint constraints.txt --output-file resolved.txt requirements.in || exit
  { grep -E '^(-[if]|--(index-url|extra-index-url|find-links|no-index|no-binary|only-binary))' requirements.in; cat resolved.txt; } >pins.txt
  # Resolving drops hashes, and uv checks those of a constraint when it installs.
  awk 1 requirements.in constraints.txt | sed -e :more -e '/\\$/N; s/\\\n/ /; tmore' | grep -e '^[^-].*--hash' >hashes.txt
  echo "Resolved Python $(<python) and $(grep -c ^[^-] pins.txt) packages, with $(grep -m 1 ^ray== pins.txt)."
  rm -rf venv resolved.txt constraints.txt requirements.in preferred* "$lock" && cd && mv "$request" "$lock"
}

build() { # DIRECTORY
  local hashes=()
  [ ! -s hashes.txt ] || hashes=(--constraint hashes.txt)
  find_uv
  rm -rf "$1"
  "$uv" venv --quiet --no-project --python "$(<python)" "$1" || {
    echo "This node has no Python $(<python), which the head has, and uv cannot download it."
    echo "Install that version here, or set UV_PYTHON_INSTALL_MIRROR."
    exit 1
  }
  if [ -d project ]; then
    (cd project && UV_PROJECT_ENVIRONMENT=$1 "$uv" sync --frozen --no-install-workspace --python "$1") || exit
  fi
  "$uv" pip install --python "$1" --requirement pins.txt "${hashes[@]}" || exit
  [ -e "$1/bin/uv" ] || ln -s "$uv" "$1/bin/uv"
  : >"$1/complete"
}

install() {
  local key directory old
  cd "$lock" || exit
  key=$({ cat python pins.txt hashes.txt project/uv.lock; uname -sm; cat /etc/os-release; } 2>/dev/null | cksum)
  directory=$root/environments/$cluster-${key// /-}
  # Hosts may share the directory.
  exec 9>>"$root/environments/.$cluster.lock" && flock 9 2>/dev/null
  [ -e "$directory/complete" ] && [ -x "$directory/bin/python" ] || build "$directory"
  echo "$directory" >"$node/environment" || exit
  old=${active-}
  [ -z "$old" ] || grep -qsxF "$old" "$node"/../*/environment || [[ $old != "$root/environments/$cluster-"* ]] || rm -rf "$old"
}

"$1"
