#!/bin/bash
# A Ray node's job, from raylift. Usage: (head | worker), in the Ray cluster's directory.
# It only waits. raylift logs in through `srun --overlap`, sets the node up and starts Ray.

fail() {
  echo "$1" >&2
  exit 1
}

is_listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

own_address() {
  { getent ahostsv4 "$SLURMD_NODENAME"; hostname -I | tr ' ' '\n'; } 2>/dev/null | awk '$1 && $1 !~ /^127\./ { print $1; exit }'
}

# In MiB. Where Slurm does not count memory, the job's share is that of its CPUs.
own_memory() { # GPUS
  local total
  total=$(awk '$1 == "MemTotal:" { print int($2 / 1024) }' /proc/meminfo)
  if [ "${SLURM_MEM_PER_NODE-}" = 0 ]; then echo "$total"
  elif [ -n "${SLURM_MEM_PER_NODE-}" ]; then echo "$SLURM_MEM_PER_NODE"
  elif [ -n "${SLURM_MEM_PER_GPU-}" ]; then echo $((SLURM_MEM_PER_GPU * $1))
  elif [ -n "${SLURM_MEM_PER_CPU-}" ]; then echo $((SLURM_MEM_PER_CPU * SLURM_CPUS_ON_NODE))
  else echo $((total * SLURM_CPUS_ON_NODE / $(getconf _NPROCESSORS_CONF))); fi
}

# sshd clears the environment, so each session is given the job's.
write_session_files() {
  mkdir hook && printf '%s\n' "$start_hook" >hook/raylift_slurm.py || return
  cat >variables <<END
export RAY_TMPDIR=\$RAYLIFT_SCRATCH RAY_START_HOOK=raylift_slurm.configure
[[ :\${PYTHONPATH-}: == *":\$RAYLIFT_SCRATCH/hook:"* ]] || export PYTHONPATH=\${PYTHONPATH:+\$PYTHONPATH:}\$RAYLIFT_SCRATCH/hook
END
  {
    (unset OLDPWD PWD SHLVL TERM start_hook; export -p)
    echo 'if [ -n "$SSH_ORIGINAL_COMMAND" ]; then exec bash --norc -c "$SSH_ORIGINAL_COMMAND"; else exec "${SHELL:-bash}" -l; fi'
  } >enter
}

# Sets $server, and $port, after which the next three are for Ray.
start_server() {
  local program try
  program=$(PATH=$PATH:/usr/sbin:/sbin command -v sshd) || fail "$SLURMD_NODENAME has no sshd program, which the job needs for itself"
  ssh-keygen -q -t ed25519 -N '' -f key || return
  printf '%s\n' "ListenAddress 127.0.0.1" "HostKey $PWD/key" "PidFile $PWD/pid" "AuthorizedKeysFile \"${shared//%/%%}/keys\"" \
    "ForceCommand bash $PWD/enter" "AuthenticationMethods publickey" "StrictModes no" "PrintMotd no" "PrintLastLog no" \
    "MaxSessions 1000" "MaxStartups 100" "AcceptEnv LC_*" "LogLevel ERROR" >sshd_config
  # All logins come from one address, so another user's failed ones would lock the owner out.
  "$program" -t -f sshd_config -o PerSourcePenalties=no 2>/dev/null && echo "PerSourcePenalties no" >>sshd_config
  for ((try = 0; try < 50; try++)); do
    # Jobs that start together take different ports, below those that the system hands out.
    port=$((24100 + (SLURM_JOB_ID + try * 397) % 2000 * 4))
    is_listening $((port + 1)) || is_listening $((port + 2)) || is_listening $((port + 3)) && continue
    (umask "$users_mask" && exec "$program" -D -e -f "$PWD/sshd_config" -p "$port") &
    server=$!
    while kill -0 "$server" 2>/dev/null; do
      [ -s pid ] && return
      sleep 0.01
    done
  done
  return 1
}

# Without cgroups, Slurm loses track of a process that detaches, as Ray's do.
own_processes() {
  local marked
  marked=$(grep -lszxF "RAYLIFT_SCRATCH=$scratch" /proc/[0-9]*/environ | cut -d / -f 3)
  ps -u "$UID" -o pid=,ppid=,stat= | awk -v roots="${server-} ${marked//$'\n'/ }" '
    BEGIN { split(roots, listed); for (at in listed) root[listed[at]] }
    $3 !~ /^Z/ { parent[$1] = $2 }
    END { for (pid in parent) for (above = pid; above in parent; above = parent[above]) if (above in root) { print pid; break } }'
}

clean_up() {
  local try pids others
  trap '' TERM HUP INT
  trap - EXIT
  unset RAYLIFT_SCRATCH
  for ((try = 0; try < 20; try++)); do
    pids=$(own_processes)
    [ -n "$pids" ] || break
    kill -KILL $pids
  done 2>/dev/null
  # The main loop may have started a `sleep` after Slurm listed the processes to signal.
  kill -KILL $(jobs -p) 2>/dev/null
  [ ! -s "$scratch/leave" ] || bash "$scratch/leave"
  cd "$shared" 2>/dev/null
  rm -rf "$scratch"
  { : >"$shared/$SLURM_JOB_ID/ended"; } 2>/dev/null
  if [[ $kind == head && ! -e $shared/$SLURM_JOB_ID/cancelled && $(<"$shared/head") == "$SLURM_JOB_ID" ]]; then
    others=$(squeue --me --all --noheader --format='%i %k' | awk -v id="$SLURM_JOB_ID" -v start="raylift:${shared##*/}:" \
      '$1 != id && index($2, start) == 1 { print $1 }')
    [ -z "$others" ] || scancel --quiet $others
  fi
}

# A head whose node has died cannot cancel its workers, and some sites let no job do so.
has_lost_head() {
  local head beat queued
  read -r head 2>/dev/null <"$shared/head" && [ "$head" != "$SLURM_JOB_ID" ] || return
  [[ -e $shared/$head/ended && ! -e $shared/$head/cancelled ]] && return
  beat=$head:$(cat "$shared/$head/beat" 2>/dev/null)
  [ "$beat" = "${last_beat-}" ] || last_beat=$beat quiet_since=$SECONDS
  ((SECONDS - quiet_since >= 120)) || return
  quiet_since=$SECONDS
  queued=$(squeue --me --all --noheader --format=%i) && ! grep -qx "$head" <<<"$queued"
}

run_node() { # (head | worker)
  local base devices=${CUDA_VISIBLE_DEVICES-} gpus terminals=no
  kind=$1 shared=$PWD users_mask=$(umask)
  umask 077
  # A socket's path may have only 107 bytes.
  for base in "${TMPDIR-}" /tmp; do
    [[ $base =~ ^/[[:alnum:]/._-]{1,15}$ ]] && scratch=$(mktemp -d "$base/rl.XXXXXX") && break
  done
  [ -n "${scratch-}" ] || fail "cannot make a directory in /tmp on $SLURMD_NODENAME"
  trap clean_up EXIT
  # Slurm signals sshd too, so a signal can come just as the EXIT trap begins. A bare `exit` would then cut that short.
  trap 'clean_up; exit 143' TERM HUP INT
  mkdir -p "$SLURM_JOB_ID" "$scratch/tmp" && cd "$scratch" || exit
  # raylift may not have learned the id from sbatch.
  [ "$kind" != head ] || echo "$SLURM_JOB_ID" >"$shared/head"
  [ "${TMPDIR:-/tmp}" != /tmp ] || export TMPDIR=$scratch/tmp
  RAYLIFT_SCRATCH=$scratch RAYLIFT_SHARED=$shared write_session_files && start_server || fail "cannot start sshd on $SLURMD_NODENAME"
  # Without root, sshd cannot give a terminal the group that it lacks.
  tac /proc/mounts | grep -m 1 ' /dev/pts ' | grep -q gid= && terminals=yes
  devices=(${devices//,/ })
  gpus=${SLURM_GPUS_ON_NODE:-${#devices[@]}}
  echo "${SLURM_NODEID:-0} $SLURMD_NODENAME $(own_address) $port $SLURM_CPUS_ON_NODE $(own_memory "$gpus") $gpus $terminals" \
    >"$shared/$SLURM_JOB_ID/host.${SLURM_NODEID:-0}"
  while kill -0 "$server" 2>/dev/null; do
    [ "$kind" != head ] || echo "$SECONDS" >"$shared/$SLURM_JOB_ID/beat"
    has_lost_head && fail "the head's job has ended"
    sleep 10 &
    wait $!
  done
  fail "its sshd has ended"
}

# raylift submits a new job in its place.
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || fail "it was requeued"
start_hook=$(
  cat <<'END'
START_HOOK
END
)
[ "$SLURM_JOB_NUM_NODES" != 1 ] || run_node "$1"
export start_hook
unset SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
exec srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --overlap --export=ALL --cpu-bind=none --mpi=none --kill-on-bad-exit \
  bash -c "$(declare -f)"'; run_node "$0"' "$1"
