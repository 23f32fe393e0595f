# Usage: DIRECTORY NUMBER ADDRESS VENV READABLE...
# The first process of one SSH host. The directory has its home, its /tmp and its /etc/ssh.
set -e
directory=$1 number=$2 address=$3 venv=$4
shift 4

# /proc is still the laptop's, so this is the id by which the laptop knows the host.
read -r pid _ </proc/self/stat
ip link add eth0 type veth peer name "host$number" netns /proc/1/ns/net
nsenter --net=/proc/1/ns/net ip link set "host$number" master rig up
ip -batch - <<<"link set lo up
addr add $address/24 dev eth0
link set eth0 up"
mount -t proc proc /proc
hostname "host$number"

# The login is unprivileged, and Ray and Python may be under /root or /tmp.
mkdir "$directory/readable"
for ((index = 1; index <= $#; index++)); do
  mkdir "$directory/readable/$index" && mount --rbind "${!index}" "$directory/readable/$index"
done
for path in /root /home /usr/local/bin /etc/profile.d; do mount -t tmpfs -o mode=755 tmpfs "$path"; done
# sshd records each terminal there, and answers nothing while it waits for the disk.
mount -t tmpfs -o mode=755 tmpfs /var/log
# A controller adds itself to the user's crontab.
mount -t tmpfs -o mode=755 tmpfs /var/spool
: >/var/log/lastlog
mount -t tmpfs -o mode=1777 tmpfs /dev/shm
mkdir /home/rig
for pair in home:/home/rig tmp:/tmp var-tmp:/var/tmp ssh:/etc/ssh ../bin:/usr/local/bin; do
  mount --bind "$directory/${pair%:*}" "${pair#*:}"
done
for ((index = 1; index <= $#; index++)); do
  [ -e "${!index}" ] || { mkdir -p "${!index}" && mount --rbind "$directory/readable/$index" "${!index}"; }
done
echo "export PATH='$venv/bin':/usr/local/bin:\$PATH RAY_USAGE_STATS_ENABLED=0" >/etc/profile.d/rig.sh

echo "$pid" >"$directory/pid"
cd /
env -i "$(command -v sshd)" -D -e &
sleep infinity &
wait $!
