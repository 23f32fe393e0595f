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
