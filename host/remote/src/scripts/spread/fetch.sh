# Usage: DIRECTORY NAME SIZE SHA256
# Fetches a file of a transfer. Each line of input names a host from which to go on. Prints how much it has twice a second,
# and how each attempt has ended.
umask 077
name=$2 size=$3 sum=$4
cd "$1" && : >>"$name" || exit
read -r _ _ _ free _ < <(df -Pk . | tail -n 1)
((free * 1024 > 2 * size)) || { echo "full"; exit; }

attempt() { # NUMBER USER ADDRESS PORT HOST_KEYS
  local offset said
  offset=$(wc -c <"$name")
  base64 -d <<<"$5" >"$name.hosts"
  # What the other host's startup files print comes before the mark.
  said=$({ ssh -nT -F /dev/null -i key -oIdentitiesOnly=yes -oBatchMode=yes -oLogLevel=ERROR -oConnectTimeout=5 \
    -oServerAliveInterval=2 -oServerAliveCountMax=4 -oHostKeyAlias=raylift-node "-oUserKnownHostsFile=$name.hosts" \
    -oStrictHostKeyChecking=yes -l "$2" -p "$4" -- "$3" "$name $offset $((size - offset))" |
    { while read -r line && [ "$line" != raylift-output ]; do :; done; exec cat >>"$name"; }; } 2>&1)
  if [ "$(wc -c <"$name")" -lt "$size" ]; then
    echo "failed $1 ${said//[$'\r\n']/ }"
  elif [ "$(sha256sum <"$name")" = "$sum  -" ]; then
    echo "complete"
  else
    rm "$name" && : >"$name"
    echo "damaged $1"
  fi
}

stop() { [ -z "${job-}" ] || { kill -KILL -- "-$job"; wait "$job"; } 2>/dev/null; }
trap stop EXIT
set -m
while read -r -t 0.5 -a source || [ $? -gt 128 ]; do
  if [ "${#source[@]}" = 5 ]; then
    stop
    attempt "${source[@]}" </dev/null &
    job=$!
  fi
  echo "has $(wc -c <"$name")"
done
