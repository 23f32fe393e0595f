# Usage: ADDRESS PORT
# Prints `open` once a port of this host is, unless the input ends first.
while :; do
  for address in 127.0.0.1 "$1"; do
    { : <>"/dev/tcp/$address/$2"; } 2>/dev/null && { echo open; exit; }
  done
  read -r -t 0.05 _
  [ $? -gt 128 ] || exit
done
