# Usage: PROGRAM ARGUMENT...
# The first process of new namespaces. When it ends, the kernel ends all the others.
set -e
export PATH=$PATH:/usr/sbin:/sbin
# A minimal system has no `ip`. 0x8914 is SIOCSIFFLAGS, and 1 is IFF_UP.
ip link set lo up 2>/dev/null ||
  python3 -c 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sh22x", b"lo", 1))'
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
