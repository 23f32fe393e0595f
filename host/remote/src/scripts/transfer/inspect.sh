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
