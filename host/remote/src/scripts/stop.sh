# Usage: (everything | node | ray | monitor) COMMAND_MARK INSTANCE_ID (head | started-head | foreign-head | worker) [GCS_HOST GCS_PORT]
# Ends processes of one node, with their descendants: Ray's monitor, all of Ray, also whatever else the
# start commands left, or also the commands that raylift runs for the user.
#
# A process is the node's if it has the node's mark in its environment, or if it is a Ray with this
# cluster's GCS. On a head that needs `foreign-head` or an earlier record, since an unrelated Ray may have
# taken the port of one that has died.
what=$1 command_mark=$2 instance=$3 role=$4
# raylift 0.1 left no `stop-ray`, and its head may be one that it adopted.
[ "$role" = started-head ] && [ -e "$node/stop-ray" ] && role=head
declare -A chosen parent kind address marked hosts ports

note_gcs() { # HOST PORT
  local host
  ports[$2]=1
  for host in "$1" $(getent ahosts "$1" | cut -d ' ' -f 1); do hosts[$host]=1; done
}
if [ "$#" -ge 6 ] && [[ $role != head || $what == monitor ]]; then note_gcs "$5" "$6"; fi
[ -r "$node/gcs" ] && note_gcs $(<"$node/gcs")
if [ "$role" != worker ]; then
  for host in 127.0.0.1 $(hostname -I 2>/dev/null); do hosts[$host]=1; done
fi

read_process() { # PID NAME
  local word gcs_port= own_ip=127.0.0.1
  case $2 in raylet | gcs_server | ray::*) kind[$1]=ray ;; python* | bash) ;; *) return ;; esac
  while IFS= read -r -d '' word; do
    case $2:$word in
    bash:*"raylift-command:$command_mark:"*) [ "$what" = everything ] && chosen[$1]=1 ;;
    bash:*) ;;
    *:/*/ray/autoscaler/*/monitor.py) kind[$1]=monitor ;;
    *:/*/ray/dashboard/*.py | *:/*/ray/_private/*.py | *:ray.util.client.server) kind[$1]=ray ;;
    *:--gcs-address=* | *:--address=*) address[$1]=${word#*=} ;;
    gcs_server:--gcs_server_port=*) gcs_port=${word#*=} ;;
    gcs_server:--node-ip-address=?*) own_ip=${word#*=} ;;
    esac
  done <"/proc/$1/cmdline"
  if [ -n "$gcs_port" ] && [ "$role" != worker ]; then
    address[$1]=$own_ip:$gcs_port hosts[$own_ip]=1
  fi
}

for path in /proc/[0-9]*; do
  [ -O "$path" ] && read -r stat <"$path/stat" || continue
  pid=${path#/proc/} name=${stat#*(} fields=(${stat##*) })
  parent[$pid]=${fields[1]}
  read_process "$pid" "${name%)*}"
done 2>/dev/null

# raylift 0.1 set no RAYLIFT_NODE. Its start commands have one of two variables that `ray up` does not set.
for path in $(grep -lszxF "RAY_CLOUD_INSTANCE_ID=$instance" /proc/[0-9]*/environ); do
  if grep -qsz '^RAYLIFT_NODE=' "$path"; then
    grep -qszxF "RAYLIFT_NODE=$node_name" "$path"
  else
    grep -qszE '^RAY_(GCS_PORT|gcs_pull_resource_loads_period_milliseconds)=' "$path"
  fi && marked[${path//[^0-9]/}]=1
done

for pid in "${!parent[@]}"; do
  host=${address[$pid]%:*} port=${address[$pid]##*:}
  host=${host//[][]/}
  if [ -z "${marked[$pid]-}" ]; then
    [ -n "${kind[$pid]-}" ] && [ -n "${hosts[${host:-none}]-}" ] && [ -n "${ports[${port:-none}]-}" ] || continue
    # This is run once a head is started or adopted, so that a later run knows its unmarked Ray.
    [ "$what" = monitor ] && mkdir -p "$node" && echo "$host $port" >"$node/gcs"
  fi
  case $what:${kind[$pid]-} in monitor:monitor | ray:?* | node:* | everything:*) chosen[$pid]=1 ;; esac
done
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
