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
# Whether this user has a process that a start command left, or there is a raylet, which may be in a container.
is_in_use() {
  pgrep -x raylet >/dev/null || grep -qsz '^RAY_CLOUD_INSTANCE_ID=' $(pgrep -u "$UID" | sed 's|.*|/proc/&/environ|') /dev/null
}
show() {
  [ -r "$claim/cluster" ] || return
  printf 'cluster %s\n' "$(<"$claim/cluster")"
  while IFS= read -r line; do printf 'tags %s\n' "$line"; done <"$claim/tags"
}

case $action in
survey)
  # Keeps the system's sweep of old temporary files away from a long-lived cluster.
  [ -O "$claim" ] && touch -c "$claim" "$claim"/*
  echo "addresses $(hostname -I 2>/dev/null) $HOSTNAME ${HOSTNAME%%.*}"
  if [ ! -e "$claim/cluster" ] && [ -s "$backup/tags" ]; then
    if is_in_use; then cluster=$(<"$backup/cluster") take "$(<"$backup/tags")"; else rm -rf "$backup"; fi
  fi
  [ -e "$backup" ] || back_up
  show && exit
  for pid in $(pgrep -x raylet); do
    grep -qsz '^RAYLIFT_TREE=' "/proc/$pid/environ" && continue
    tr '\0' '\n' <"/proc/$pid/cmdline" | sed -n 's/^--gcs-address=/joined /p'
    grep -qsz '^RAY_gcs_pull_resource_loads_period_milliseconds=' "/proc/$pid/environ" && echo started-by-raylift
  done 2>/dev/null
  # What `ray up` leaves on a head, with Docker and without.
  for config in "/tmp/ray_tmp_mount/$cluster/~/ray_bootstrap_config.yaml" ~/ray_bootstrap_config.yaml; do
    [ -r "$config" ] && printf 'bootstrap %s\n' "$(tr -d '\n' <"$config")"
  done
  ;;
claim)
  take "$3"
  back_up
  show || fail "cannot write $claim"
  ;;
tag)
  # A host that `ray up` started has no claim until it is first tagged.
  [ -e "$claim" ] || case $3 in *'"ray-cluster-name"'*) take "$3" ;; esac
  ours || { echo gone; exit; }
  writable
  printf '%s\n' "$3" >>"$claim/tags" || exit
  back_up
  ;;
release)
  ours || exit 0
  writable
  rm -rf "$backup"
  mv -T "$claim" "$claim.$$" && rm -rf "$claim.$$" || exit
  ;;
esac
exit 0
