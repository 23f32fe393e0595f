# Usage: HOLDER SECONDS
# Holds the cluster's lock for as long as a line arrives every so many seconds, and answers each.
# The lock dies with this shell, so no clock is compared and nothing goes stale.
command -v flock >/dev/null || { echo "error flock is not installed"; exit; }
exec 9>>"$state/lock"
flock -n 9 || { echo "held $(cat "$state/holder" 2>/dev/null)"; flock 9; } || exit
printf %s "$1" >"$state/holder"
echo granted
while read -r -t "$2" _; do echo held; done
