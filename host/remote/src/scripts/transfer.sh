# Usage: STORE TRASH FUNCTION ARGUMENT...
# The node's side of copying files. STORE holds the upload records. It and TRASH may be empty for
# the usual places. Fields of input and output end with a NUL.
store=${1:-$HOME/.local/state/raylift}
all_trash=${2:-$store/trash}
hasher=(sha256sum)
command -v sha256sum >/dev/null || hasher=(shasum -a 256)

device() { stat -c %d "$1" 2>/dev/null || stat -f %d "$1"; }

# Sets $path, in which the directories that exist have their links resolved.
resolve() {
  local above=$1 rest=
  [[ $above == /* ]] || above=$HOME/$above
  while [ ! -d "$above" ]; do
    above=${above%/} rest=/${above##*/}$rest
    above=${above%/*}/
  done
  existing=$(cd -P -- "$above" && pwd) || exit
  path=${existing%/}$rest
  path=${path:-/}
}

# Prints a path's full name, its kind and its record's file, followed by the record.
# Hosts that share a home share the records of what is in it, and have their own for the rest.
describe() { # PATH SENDER
  local home scope=$HOSTNAME kind= record
  resolve "$1"
  home=$(cd -P ~ && pwd)
  [[ $path/ == "$home"/* ]] && [ "$(device "$existing")" = "$(device "$home")" ] && scope=
  record=$(printf '%s\0' "$scope" "$path" "$2" | "${hasher[@]}") || exit
  record=$store/uploads/${record:0:32}
  if [ -d "$path" ]; then kind=d; elif [ -e "$path" ] || [ -L "$path" ]; then kind=f; fi
  printf '%s\0' "$path" "$kind" "$record"
  [ ! -e "$record" ] || cat "$record"
}

# A file whose target is a directory goes into it.
open_target() { # PATH SENDER [FILE_NAME]
  resolve "$1"
  if [ -n "${3-}" ] && [ -d "$path" ]; then describe "$path/$3" "$2"; else describe "$path" "$2"; fi
}

# Prints what a path names, or else what it matches as a pattern: the name, and where it leads.
find_sources() { # PATH
  local IFS= matches=("$1") match
  cd || exit
  [ -e "$1" ] || matches=($1)
  for match in "${matches[@]}"; do
    [ -e "$match" ] || continue
    if [ -d "$match" ]; then resolve "$match"; else path=$(readlink -f -- "$match") || exit; fi
    printf '%s\0' "$match" "$path"
  done
}

# Input is pairs of a request and a path: `exists`, `read`, `tree`, or a size and a time with which the
# file need not be read. Output is pairs of a kind and a path, an empty field, and the files' hashes.
inspect() { # DIRECTORY
  local request name
  work=$(mktemp -d) && trap 'rm -rf "$work"' EXIT && cat >"$work/requests" || exit
  cd -- "$1" || exit
  look() {
    if [ -L "$2" ]; then
      printf 'l%s\0%s\0' "$(readlink "$2")" "$2"
    elif [ -d "$2" ]; then
      printf 'd\0%s\0' "$2"
    elif [[ $1 == [0-9]* && $1 == "$(stat -c '%s %Y' "$2" 2>/dev/null)" ]]; then
      printf '=\0%s\0' "$2"
    elif [ -e "$2" ]; then
      printf '?\0%s\0' "$2"
      [ "$1" != exists ] && [ -f "$2" ] && printf '%s\0' "$2" >&3
    fi
  }
  while IFS= read -r -d '' request && IFS= read -r -d '' name; do
    [ "$request" = tree ] || { look "$request" "$name"; continue; }
    find "$name" -print0 >"$work/tree" 2>/dev/null
    while IFS= read -r -d '' name; do look read "$name"; done <"$work/tree"
  done <"$work/requests" 3>"$work/files"
  printf '\0'
  # A file that cannot be read gets no hash, and so counts as changed.
  [ -s "$work/files" ] && xargs -0 "${hasher[@]}" <"$work/files" 2>/dev/null
  return 0
}

# An upload keeps a directory read-only that is so at its source.
move() { # PATH TARGET
  local status
  [ -w "${1%/*}" ] && { mv "$1" "$2"; return; }
  chmod u+w "${1%/*}" || return
  mv "$1" "$2"
  status=$?
  chmod u-w "${1%/*}"
  return "$status"
}

# Input is pairs of an action and a path, an empty field, and the entries that are about to be uploaded.
# Prints the directory of the trash that has the files.
make_room() { # DIRECTORY RECORD
  local action name trash=$all_trash/$(date -u +%Y%m%dT%H%M%SZ)-$$${1%/} to
  work=$(mktemp) && trap 'rm -f "$work"' EXIT && cat >"$work" && cd -- "$1" || exit
  umask 077
  {
    while IFS= read -r -d '' action && [ -n "$action" ] && IFS= read -r -d '' name; do
      [ "$action" = rmdir ] && { rmdir "$name" 2>/dev/null; continue; }
      to=$trash/$name
      [ -d "${to%/*}" ] || mkdir -p "${to%/*}" || exit
      if [ "$action" = save ]; then
        cp -PRp "$name" "$to"
      elif [ -e "$to" ]; then
        # It was saved with its repository.
        rm -rf "$name"
      else
        move "$name" "$to"
      fi || { [ ! -e "$name" ] || exit; }
    done
    mkdir -p "${2%/*}" && cat >>"$2" || exit
  } <"$work"
  printf %s "$trash"
}

# These three find out whether two nodes have the same directory, as on a network file system.
put_probe() { : >"$1"; }
has_probe() { [ ! -e "$1" ] || echo yes; }
remove_probe() { rm -f "$1"; }

# Replaces a record with the input, and empties the trash of what has expired.
commit() { # RECORD BYTES DAYS
  local draft=$1.$HOSTNAME.$$
  umask 077
  mkdir -p "${1%/*}" && cat >"$draft" && [ "$(wc -c <"$draft")" -eq "$2" ] && mv -f "$draft" "$1" ||
    { rm -f "$draft"; exit 1; }
  [ -d "$all_trash" ] && find "$all_trash" -mindepth 1 -maxdepth 1 -mmin "+$(($3 * 24 * 60))" -exec rm -rf {} +
  return 0
}

"${@:3}"
