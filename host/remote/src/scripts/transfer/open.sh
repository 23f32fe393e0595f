# Prints a path's full name, its kind and its record's file, followed by the record.
# A file whose target is a directory goes into it.
open_target() { # PATH SENDER [FILE_NAME]
  resolve "$1"
  if [ -n "${3-}" ] && [ -d "$path" ]; then find_record "$path/$3" "$2"; else find_record "$path" "$2"; fi
  printf '%s\0' "$path" "$kind" "$record"
  [ ! -e "$record" ] || cat "$record"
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
