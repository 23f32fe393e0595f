empty_trash() { # DAYS
  [ -d "$all_trash" ] && find "$all_trash" -mindepth 1 -maxdepth 1 -mmin "+$(($1 * 24 * 60))" -exec rm -rf {} +
  return 0
}

# Replaces a record with the input, and empties the trash of what has expired.
commit() { # RECORD BYTES DAYS
  local draft=$1.$HOSTNAME.$$
  umask 077
  mkdir -p "${1%/*}" && cat >"$draft" && [ "$(wc -c <"$draft")" -eq "$2" ] && mv -f "$draft" "$1" ||
    { rm -f "$draft"; exit 1; }
  rm -rf "$1.partial"
  empty_trash "$3"
}
