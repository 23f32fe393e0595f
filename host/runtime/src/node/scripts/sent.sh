# Usage: DIRECTORY RECORD [prune], with the paths that were just copied on standard input, each ending in NUL.
# The record holds all that were ever copied. `prune` removes those of them that are no longer sent.
cd "$1" && LC_ALL=C sort -z >"$2.now" && touch "$2" || exit
if [ "$3" = prune ]; then
  # Deepest first. A directory in which a job has written stays.
  LC_ALL=C comm -z -23 "$2" "$2.now" | LC_ALL=C sort -zr | xargs -0r rm -df -- 2>/dev/null
  mv "$2.now" "$2"
else
  LC_ALL=C sort -zu -o "$2" "$2" "$2.now" && rm "$2.now"
fi
