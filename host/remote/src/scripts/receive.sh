# Prints how much of a file is here, and appends the pieces on standard input, each of which follows a line with its size.
# What a lost connection leaves is kept for the next try. Any other failure leaves nothing.
receive_pieces() { # FILE SHA256
  local size
  : >>"$1" && wc -c <"$1" || return
  while read -r size || return; [ "$size" != 0 ]; do
    dd bs="$size" count=1 iflag=fullblock status=none 2>&1 >>"$1" || { rm -f "$1"; return 1; }
    echo received
  done
  [ "$(sha256sum <"$1")" = "$2  -" ] || { rm -f "$1"; echo "it arrived damaged"; return 1; }
}
