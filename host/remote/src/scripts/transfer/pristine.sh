# Only raylift writes to the untouched copy, so its version says what is in it. Prints `applies` if the patch does.
patch_pristine() { # DIRECTORY OLD_VERSION NEW_VERSION
  local directory=$HOME/${1#\~/} version action name
  read -r version 2>/dev/null <"$directory.version"
  if [ "$version" != "$3" ]; then
    rm -f "$directory.version" || exit
    [ "$version" = "$2" ] && unpack && cd "$directory" || return 0
    while IFS= read -r -d '' action && [ -n "$action" ] && IFS= read -r -d '' name; do
      if [ "$action" = rmdir ]; then rm -rf "$name"; else rm -f "$name"; fi || return 0
    done <"$work/room"
    place "$work/files" "$directory" && set_pristine_version "$1" "$3" || return 0
  fi
  [ ! -d "$directory" ] || echo applies
}

# An empty version says that it is not known.
set_pristine_version() { # DIRECTORY VERSION
  local file=$HOME/${1#\~/}.version
  if [ -n "$2" ]; then echo "$2" >"$file"; else rm -f "$file"; fi
}
