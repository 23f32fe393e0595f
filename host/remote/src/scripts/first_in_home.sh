# Usage: CLUSTER RUN NODE
# Prints the node that, in this run, came first to this home directory.
mkdir -p ~/.cache/raylift 2>/dev/null && cd ~/.cache/raylift || { printf %s "$3"; exit; }
for mark in "first.$1".*; do [ "$mark" = "first.$1.$2" ] || rm -f "$mark"; done
if ln -sn "$3" "first.$1.$2" 2>/dev/null; then printf %s "$3"; else readlink "first.$1.$2" || printf %s "$3"; fi
