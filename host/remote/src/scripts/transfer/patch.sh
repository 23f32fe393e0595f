# A patch is an archive of `expected`, which has pairs of a content and a path, `room` for `make_room`, the new `files`,
# and `entries` for the record.

has_expected() {
  local wanted name found
  while IFS= read -r -d '' wanted && IFS= read -r -d '' name; do
    if [ -L "$name" ]; then
      found=l$(readlink "$name")
    elif [ -d "$name" ]; then
      found=d
    elif [ -f "$name" ]; then
      found=$("${hasher[@]}" <"$name") found=f${found:0:64}
    elif [ -e "$name" ]; then
      return 1
    else
      found=
    fi
    [ "$found" = "$wanted" ] || return
  done <"$work/expected"
}

# Prints the recorded directories that have changed since the last upload (d), all that is in them (e), and on request
# the files that have changed (c). The node's own directories may be of any size, and are not entered.
list_changes() { # [with-files]
  among() { xargs -0 -r bash -c 'find -H "${@:$0+1}" "${@:1:$0}"' $# "$@" 2>/dev/null; }
  local -x LC_ALL=C
  { printf '.\0'; grep -az -A1 --no-group-separator '^[0-7]* d$' "$record" | sed -zn 'x;/^[0-7]* d$/{g;s|^|./|p}'; } |
    sort -zu >"$work/directories"
  # A disk that is no longer mounted changes no time, and leaves directories missing or empty.
  among -maxdepth 0 -type d ! -cnewer "$work/since" ! -empty -print0 <"$work/directories" |
    sort -z - "$work/directories" | uniq -zu >"$work/changed"
  sed -z 's/^/d/' "$work/changed"
  among -mindepth 1 -maxdepth 1 -printf 'e%p\0' <"$work/changed" | head -c 4000000
  [ -z "${1-}" ] || among -mindepth 1 -maxdepth 1 ! -type d -cnewer "$work/since" -printf 'c%p\0' <"$work/directories"
  return 0
}

# Changes nothing unless the record is at the old version and the patched paths are as they were uploaded.
# Prints `applies`, the directory of the trash, and the node's own changes.
patch() { # PATH OLD_VERSION NEW_VERSION (apply | check) DAYS [with-files]
  local version trash=
  find_record "$1" ""
  [ "$kind" = d ] && [ -s "$record" ] && unpack && cd -- "$path" || return 0
  # Hosts that share a home take turns, and the later ones find it done.
  exec 9>>"$record" && flock -w 30 9 2>/dev/null
  touch -r "$record" "$work/since"
  version=$(tail -c 42 "$record" | tr -d '\0')
  if [ "$version" != "version $3" ]; then
    [ "$version" = "version $2" ] && has_expected || return 0
    if [ "$4" = apply ]; then
      trash=$(make_room "$path" "$record" <"$work/room") && place "$work/files" "$path" || exit
      { cat "$work/entries" && printf 'version %s\0\0' "$3"; } >>"$record" || exit
      empty_trash "$5"
    fi
  fi
  exec 9>&-
  printf '%s\0' applies "$trash"
  list_changes ${6-}
}
