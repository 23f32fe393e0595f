# Usage: PROGRAM ARGUMENT...
# The first process of new namespaces. When it ends, the kernel ends all the others.
set -e
export PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
mount -t tmpfs -o mode=755 tmpfs /run

IFS=: read -ra kept <<<"$RAYLIFT_RIG_KEEP"
for index in "${!kept[@]}"; do
  mkdir -p "/run/kept/$index" && mount --rbind "${kept[index]}" "/run/kept/$index"
done
for directory in /tmp /var/tmp /dev/shm; do mount -t tmpfs -o mode=1777 tmpfs "$directory"; done
for index in "${!kept[@]}"; do
  [ -e "${kept[index]}" ] || { mkdir -p "${kept[index]}" && mount --rbind "/run/kept/$index" "${kept[index]}"; }
done
cd "$PWD" 2>/dev/null || cd /
unset TMPDIR {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

# Not `exec`, since this shell must reap orphans.
"$@" || exit
