# Usage: [ENGINE NAME]
# Removes this container, and the one that was last started here, which may have had another name.
remove() {
  command -v "$1" >/dev/null || return 0
  for ((try = 0; try < 100; try++)); do
    said=$("$1" inspect --type container -f '{{.State.Running}}' "$2" 2>&1) || break
    "$1" rm -f "$2" >/dev/null 2>&1 || sleep 0.1
  done
  # An engine that does not answer may still be running it.
  case $said in *[Nn]o\ such*) ;; *) echo "cannot remove the container $2: $said" >&2; exit 1 ;; esac
}
[ -r "$state/container" ] && read -r engine name <"$state/container" && remove "$engine" "$name"
[ "$#" = 2 ] && remove "$1" "$2"
rm -f "$state/container"
