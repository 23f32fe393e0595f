# Usage: MARK [PUBLIC_KEY]
# Lets a cluster's controller log in as this user, or with no key takes that back.
keys=~/.ssh/authorized_keys
if [ -n "${2-}" ]; then
  umask 077
  grep -qsF "$2" "$keys" && exit
  mkdir -p ~/.ssh || exit
  [ -z "$(tail -c 1 "$keys" 2>/dev/null)" ] || echo >>"$keys"
  echo "no-agent-forwarding,no-port-forwarding,no-X11-forwarding $2 $1" >>"$keys"
elif grep -qs " $1\$" "$keys"; then
  # By a rename, so hosts that share a home cannot cut the file short for each other.
  sed -i --follow-symlinks "/ $1\$/d" "$keys"
fi
