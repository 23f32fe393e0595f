# Usage: TEMP_DIR PART...   from logs, debug-state, pip, processes and arguments
# Writes a .tar.gz of this node's Ray session.
find_session "$1"
shift
work=$(mktemp -d) || exit
trap 'rm -rf "$work"' EXIT
columns=pid,stat,comm
case " $* " in *" arguments "*) columns=pid,stat,args ;; esac
for part; do
  case $part in
  logs) cp -R "$session/logs" "$work/logs" ;;
  debug-state) cp "$session"/logs/debug_state*.txt "$work" ;;
  pip) "$(command -v python || command -v python3)" -m pip freeze >"$work/pip_packages.txt" ;;
  processes)
    pids=$(ps -eo pid=,args= | awk '/raylet|gcs_server|ray::|\/ray\/|ray\.util/ && !/awk|raylift-output/ {print $1}')
    [ -z "$pids" ] || ps -ww -o "$columns" -p "$(echo $pids | tr ' ' ,)" >"$work/processes.txt"
    ;;
  esac
done 2>"$work/problems.txt"
[ -s "$work/problems.txt" ] || rm "$work/problems.txt"
tar -C "$work" -czf - .
