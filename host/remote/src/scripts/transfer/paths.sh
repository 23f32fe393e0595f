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

# Sets $path, its $kind, and the file of its $record.
# Hosts that share a home share the records of what is in it, and have their own for the rest.
find_record() { # PATH SENDER
  local home scope=$HOSTNAME
  resolve "$1"
  home=$(cd -P ~ && pwd)
  [[ $path/ == "$home"/* ]] && [ "$(device "$existing")" = "$(device "$home")" ] && scope=
  record=$(printf '%s\0' "$scope" "$path" "$2" | "${hasher[@]}") || exit
  record=$store/uploads/${record:0:32}
  if [ -d "$path" ]; then kind=d; elif [ -e "$path" ] || [ -L "$path" ]; then kind=f; else kind=; fi
}
