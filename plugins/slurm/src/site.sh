# Usage: SLURM_CLUSTER RAY_CLUSTER FUNCTION ARGUMENT...
# A Ray cluster's directory has:
#   keys      the public keys that its jobs accept
#   head      the id of its latest head
#   KEY.tags  a job's first tags, by the key in its comment
#   ID.log    a job's output
#   ID/       its later `tags`, a `host.N` for each node that is ready, and the marks `cancelled` and `ended`
export LC_ALL=C
slurm_name() {
  local config
  config=$(scontrol show config) && sed -n 's/^ClusterName *= *//p' <<<"$config"
}
site=$1 cluster=$2
[ -n "$site" ] || site=$(slurm_name) || exit
root=$HOME/.local/state/raylift/slurm/$site
directory=$root/$cluster
users_mask=$(umask)
umask 077

describe() {
  echo "$site" && id -un && sinfo --all --noheader --exact --format='%P %c %m'
}

accept_key() { # PUBLIC_KEY
  [ -z "$1" ] || grep -qsxF "$1" "$directory/keys" || echo "$1" >>"$directory/keys"
}

show() { # LABEL FILE
  local line
  [ ! -e "$2" ] || while IFS= read -r line; do echo "$1 $line"; done <"$2"
}

list() { # PUBLIC_KEY
  local queue line id state reason partition mark name key file
  queue=$(squeue --me --all --states=all --noheader \
    --Format='JobID:|,State:|,Reason:|,Partition:|,RestartCnt:|,TimeLeft:|,TimeLimit:|,StartTime:|,NumNodes:|,Comment:') || return
  # Whoever may run this as the user may also log in to the user's jobs.
  [ ! -d "$directory" ] || accept_key "$1"
  while IFS= read -r line; do
    IFS=: read -r mark name key <<<"${line##*|}"
    [[ $line =~ ^[0-9]+\| && $mark == raylift && $name == "${cluster:-$name}" ]] || continue
    IFS='|' read -r id state reason partition _ <<<"$line"
    # Slurm keeps a record of some jobs that it has refused.
    [[ $state != FAILED || -d $root/$name/$id ]] || continue
    echo "job $line"
    show tags "$root/$name/$key.tags"
    show tags "$root/$name/$id/tags"
    for file in "$root/$name/$id"/host.*; do show host "$file"; done
    [ ! -e "$root/$name/$id/cancelled" ] || echo cancelled
    case $state:$reason in
    PENDING:Partition*Limit | PENDING:PartitionConfig)
      echo "detail $(sinfo --noheader --partition="$partition" --format='%R has a time limit of %l, and allows %s nodes' | head -n 1)"
      ;;
    FAILED:* | COMPLETED:*) echo "detail $(tail -n 1 "$root/$name/$id.log" 2>/dev/null || echo "its node cannot write to the home directory")" ;;
    esac
  done <<<"$queue"
}

# A job gets nothing of the caller's environment that sbatch itself does not need.
plain_sbatch() (
  for name in $(compgen -e); do
    case $name in HOME | USER | LOGNAME | PATH | LD_LIBRARY_PATH | SLURM_CONF* | SBATCH_*) ;; *) unset "$name" ;; esac
  done
  umask "$users_mask"
  exec sbatch "$@"
)

# Prints one line: `submitted ID`, `refused WHY`, or `tried` for a key whose last outcome is unknown.
submit_one() { # KEY TAGS (head | worker) OPTION...
  local key=$1 kind=$3 id said
  if [ -e "$directory/$key.tags" ] && [ "$again" != again ]; then echo tried && return; fi
  printf '%s\n' "$2" >"$directory/$key.tags" || exit
  [ "$kind" != head ] || rm -f "$directory/head"
  if said=$(plain_sbatch "${@:4}" --parsable --no-requeue --comment="raylift:$cluster:$key" --chdir="$directory" \
    --output=%j.log --error=%j.log /dev/stdin "$kind" 2>&1 <<<"$script"); then
    id=$(grep -Eo '^[0-9]+(;|$)' <<<"$said" | tail -n 1)
    mkdir -p "$directory/${id%;}"
    [ "$kind" != head ] || echo "${id%;}" >"$directory/head"
    echo "submitted ${id%;}"
  else
    echo "refused ${said//$'\n'/$'\t'}"
    # The others would each wait as long.
    case $said in *"timed out"* | *"Unable to contact"*) exit 0 ;; esac
  fi
}

submit() { # PUBLIC_KEY SCRIPT (first | again) QUOTED_ARGUMENTS...
  local script=$2 again=$3 one
  mkdir -p "$directory" && accept_key "$1" || return
  for one in "${@:4}"; do eval "submit_one $one"; done
}

try() { # OPTION...
  if plain_sbatch "$@" --test-only --wrap=true 2>&1; then echo accepted; fi
}

tag() { # ID TAGS
  [ -d "$directory" ] || return 0
  mkdir -p "$directory/$1" && printf '%s\n' "$2" >>"$directory/$1/tags" || return
  if [[ -e $directory/$1/host.0 && ! -e $directory/$1/ended && ! -e $directory/$1/cancelled ]]; then echo running; fi
}

cancel() { # ID...
  local id
  # The mark comes first, so that a head that ends knows that raylift sees to its workers.
  for id; do mkdir -p "$directory/$id" && : >"$directory/$id/cancelled"; done 2>/dev/null
  scancel --quiet "$@"
}

clean() {
  [ -z "$cluster" ] || rm -rf "$directory"
}

"${@:3}"
