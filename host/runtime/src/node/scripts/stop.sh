# Usage: (ray INSTANCE_ID | monitor)
# Ends this user's Ray, or only its monitor, with all their descendants. `ray stop` may not be on
# PATH, takes seconds, and kills by substring.
what=$1 instance=${2-}
declare -A chosen parent

is_ray() { # PID NAME
  case $2 in raylet | gcs_server | ray::*) [ "$what" = ray ]; return ;; python*) ;; *) return 1 ;; esac
  local word
  while IFS= read -r -d '' word; do
    case $what:$word in
    *:/*/ray/autoscaler/*/monitor.py) return 0 ;;
    ray:/*/ray/dashboard/*.py | ray:/*/ray/_private/*.py | ray:ray.util.client.server) return 0 ;;
    esac
  done <"/proc/$1/cmdline"
  return 1
}

for path in /proc/[0-9]*; do
  [ -O "$path" ] && read -r stat <"$path/stat" || continue
  pid=${path#/proc/} name=${stat#*(} fields=(${stat##*) })
  parent[$pid]=${fields[1]}
  # A `localhost` cluster on this host is another cluster.
  is_ray "$pid" "${name%)*}" && ! grep -qsz '^RAYLIFT_TREE=' "$path/environ" && chosen[$pid]=1
done 2>/dev/null
if [ -n "$instance" ]; then
  for path in $(grep -lszxF "RAY_CLOUD_INSTANCE_ID=$instance" /proc/[0-9]*/environ); do
    pid=${path//[^0-9]/}
    [ -n "${parent[$pid]-}" ] && chosen[$pid]=1
  done
fi
for pid in "${!parent[@]}"; do
  above=$pid
  while [ -n "$above" ] && [ -z "${chosen[$above]-}" ]; do above=${parent[$above]-}; done
  [ -n "$above" ] && chosen[$pid]=1
done

alive() {
  for pid in "${!chosen[@]}"; do
    read -r stat <"/proc/$pid/stat" && [[ ${stat##*) } != Z* ]] || unset "chosen[$pid]"
  done 2>/dev/null
  [ "${#chosen[@]}" -gt 0 ]
}
[ -n "${!chosen[*]}" ] && kill -TERM "${!chosen[@]}" 2>/dev/null
for ((try = 0; try < 160; try++)); do
  alive || exit 0
  [ "$try" -ge 10 ] && kill -KILL "${!chosen[@]}" 2>/dev/null
  sleep 0.05
done
echo "these processes do not end: ${!chosen[*]}" >&2
exit 1
