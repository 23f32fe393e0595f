# Usage: HOLDER SECONDS [with-applied]
# Holds the cluster's lock for as long as a line arrives every so many seconds, and answers each.
# The lock dies with this shell, so no clock is compared and nothing goes stale.
# Those who wait share a lock on `queue`, and the line `?` asks whether there are any.
# Reading and writing the applied config here saves the round trips of a command for each.
command -v flock >/dev/null || { echo "error flock is not installed"; exit; }
exec 9>>"$state/lock" 8>>"$state/queue"
flock -n 9 || { echo "held $(cat "$state/holder" 2>/dev/null)"; flock -s 8; flock 9 && flock -u 8; } || exit
printf %s "$1" >"$state/holder"
echo granted
[ -z "${3-}" ] || { cat "$state/applied.json" 2>/dev/null; echo; }
while read -r -t "$2" line; do
  if [[ $line == {* ]]; then
    (umask 077; printf %s "$line" >"$state/applied.new" && mv "$state/applied.new" "$state/applied.json") && echo held || echo unwritten
  elif [ -n "$line" ] && ! flock -n "$state/queue" true; then echo wanted; else echo held; fi
done
