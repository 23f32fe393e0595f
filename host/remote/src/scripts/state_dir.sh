# Takes the cluster's slug from $1. A home may be shared between hosts, so this is on local disk.
if [ -n "${RAYLIFT_TREE-}" ]; then
  state=$RAYLIFT_TREE/state
elif [ -n "${RAYLIFT_SCRATCH-}" ]; then
  state=$RAYLIFT_SCRATCH/state
else
  [ -d "/var/tmp/raylift-$UID" ] || mkdir -p -m 700 "/var/tmp/raylift-$UID" || exit
  [ -O "/var/tmp/raylift-$UID" ] && [ ! -L "/var/tmp/raylift-$UID" ] ||
    { echo "/var/tmp/raylift-$UID belongs to another user" >&2; exit 1; }
  state=/var/tmp/raylift-$UID/$1
fi
[ -d "$state" ] || mkdir -p "$state" || exit
# What waits for a command ends when the machine is stopped or rebooted.
{ read -r deferred </proc/sys/kernel/random/boot_id; } 2>/dev/null
deferred=$state/deferred/boot-${deferred-}
shift
