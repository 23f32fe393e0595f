# Usage: ADDRESS PORT
# Joins input and output to a port of this host. Unlike `ssh -W` it works where forwarding is
# forbidden, and tells a refusal from any other failure.
port=$2
join() {
  local address
  for address; do
    { exec 3<>"/dev/tcp/$address/$port"; } 2>/dev/null || continue
    echo open
    # Either side may be the one that closes.
    exec 4<&0
    { cat <&4 >&3; kill $$; } &>/dev/null &
    exec cat <&3
  done
}
join 127.0.0.1 "$1" ::1
# It may listen on only one of the host's other addresses.
join $(hostname -I 2>/dev/null)
said=$(LC_ALL=C bash -c 'exec 3<>"/dev/tcp/127.0.0.1/$0"' "$2" 2>&1)
case $said in *refused*) echo refused ;; *) echo "${said:-it has only just opened}" ;; esac
