# Usage: PUBLIC_KEY (add MARK | remove MARK...)
# Lets a cluster's controller log in as this user, or takes that back. To remove, the key may be empty.
keys=~/.ssh/authorized_keys key=$1 action=$2
shift 2
umask 077
line="no-agent-forwarding,no-port-forwarding,no-X11-forwarding $key ${1-}"
if [ "$action" = add ]; then
  grep -qsxF "$line" "$keys" && exit
  mkdir -p ~/.ssh || exit
fi
# Hosts and clusters that share a home take turns, where its file system has locks.
[ -d ~/.ssh ] && exec 9<~/.ssh && flock -w 5 9 2>/dev/null
# Neither a key nor a mark has a character that is special to sed.
patterns=()
for text in "$key" "$@"; do
  [ -n "$text" ] && grep -qsF "$text" "$keys" && patterns+=(-e "\\#$text#d")
done
# By a rename, so that no host can cut the file short for another.
[ "${#patterns[@]}" = 0 ] || sed -i --follow-symlinks "${patterns[@]}" "$keys" || exit
if [ "$action" = add ]; then
  [ -z "$(tail -c 1 "$keys" 2>/dev/null)" ] || echo >>"$keys"
  echo "$line" >>"$keys"
fi
