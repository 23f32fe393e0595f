# Usage: ROOT PATH, with a tar archive of the head's PATH as input.
# On a shared disk these are the same files, so none is replaced until all have arrived.
cd "${1:-$HOME}" && archive=$(mktemp) && trap 'rm -f "$archive"' EXIT && cat >"$archive" || exit
exec 2>&1
last_copy=$node/synced-$(printf %s "$1$2" | cksum | cut -d ' ' -f 1)
trash=${nodes%/nodes}/trash/$(date -u +%Y%m%dT%H%M%SZ)-$$
# A file that this worker has written since the last copy is saved first.
while IFS= read -r name; do
  [ -f "$name" ] && [ "$name" -nt "$last_copy" ] || continue
  (umask 077 && mkdir -p "$trash$PWD/${name%/*}") && cp -p "$name" "$trash$PWD/$name" || exit
done < <(LC_ALL=C tar --quoting-style=literal -df "$archive" 2>/dev/null | sed -nE 's/: (Contents differ|Size differs)$//p')
tar -xf "$archive" && mkdir -p "$node" && touch "$last_copy" || exit
[ ! -d "$trash" ] || printf %s "$trash"
