# Prints the host's claim, or else the Ray that runs there. It needs `claim.sh` first.

# Whether this user has a process that a start command left, or there is a raylet, which may be in a container.
is_in_use() {
  pgrep -x raylet >/dev/null || grep -qsz '^RAY_CLOUD_INSTANCE_ID=' $(pgrep -u "$UID" | sed 's|.*|/proc/&/environ|') /dev/null
}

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
exit 0
