# Usage: survey CLUSTER | claim CLUSTER TAGS | tag CLUSTER TAGS | release CLUSTER
#
# A host is a node while it has a claim: a directory on local disk that every user can read. Its
# `tags` file holds JSON objects, one a line, of which the later ones win.
claim=/var/tmp/raylift-claim
# A copy of it, for a host whose /var/tmp is emptied while it is a node.
backup=~/.local/state/raylift/claims/$HOSTNAME
action=$1 cluster=$2
umask 022

fail() { echo "$*" >&2; exit 1; }
ours() { [ "$(cat "$claim/cluster" 2>/dev/null)" = "$cluster" ]; }
writable() { [ -O "$claim" ] && [ ! -L "$claim" ] || fail "its claim belongs to the user $(stat -c %U "$claim")"; }

take() {
  # A rename never replaces a directory that has files, so one claimant wins, and wins whole.
  draft=$(mktemp -d "$claim.XXXXXX") || exit
  chmod 755 "$draft" && printf %s "$cluster" >"$draft/cluster" && printf '%s\n' "$1" >"$draft/tags" &&
    mv -T "$draft" "$claim" 2>/dev/null
  rm -rf "$draft"
}

back_up() {
  [ -O "$claim" ] && mkdir -p "$backup" && cp "$claim/cluster" "$claim/tags" "$backup"
} 2>/dev/null
show() {
  [ -r "$claim/cluster" ] || return
  printf 'cluster %s\n' "$(<"$claim/cluster")"
  while IFS= read -r line; do printf 'tags %s\n' "$line"; done <"$claim/tags"
}
