# Functions that find the Ray of the node $node_name.

# Sets $raylet to its directory in /proc. A raylet with no mark counts only if raylift did not start this node.
find_raylet() {
  local path
  raylet=
  for path in $(grep -lsx raylet /proc/[0-9]*/comm); do
    path=${path%/comm}
    [ -O "$path" ] && grep -qsz . "$path/cmdline" || continue
    if grep -qszxF "RAYLIFT_NODE=$node_name" "$path/environ"; then
      raylet=$path
      break
    elif [ -z "$node_name" ] || { [ ! -e "$node/stop-ray" ] && ! grep -qsz ^RAYLIFT_NODE= "$path/environ"; }; then
      raylet=${raylet:-$path}
    fi
  done
  [ -n "$raylet" ]
}

# Sets $session to Ray's session directory. TEMP_DIR is the shell word after the head's `--temp-dir`.
find_session() { # [TEMP_DIR]
  local word
  session=
  if find_raylet; then
    while IFS= read -r -d '' word; do
      [[ $word == --session_dir=* ]] && session=${word#*=}
    done <"$raylet/cmdline"
  fi
  [ -n "$session" ] || read -r session 2>/dev/null <"$node/session"
  [ -z "$session" ] || return 0
  [ -z "${1-}" ] || session=$(eval "printf %s $1" 2>/dev/null)
  session=${session:-${RAYLIFT_RAY_DIR:-${RAY_TMPDIR:-/tmp}/ray}}/session_latest
}
