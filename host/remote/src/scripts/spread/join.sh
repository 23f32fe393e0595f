# Usage: TRANSFER HOST_NUMBER PUBLIC_KEY SERVE_SCRIPT
# Makes this host a part of a transfer for as long as a line arrives every minute. The first line has the private key.
umask 077
dir=$state/transfer-$1 keys=~/.ssh/authorized_keys
edit_keys() { (mkdir -p ~/.ssh && exec 9<~/.ssh && { flock -w 5 9; "$@"; }) 2>/dev/null; }
add_key() { { [ -z "$(tail -c 1 "$keys")" ] || echo; echo "$1"; } >>"$keys"; }
leave() {
  [ ! -s "$1/mark" ] || edit_keys sed -i --follow-symlinks "/ $(<"$1/mark")\$/d" "$keys"
  rm -rf "$1"
}
# A host that lost its power has left these behind.
for old in $(find "$state"/transfer-*/alive -mmin +2 2>/dev/null); do leave "${old%/*}"; done
trap 'leave "$dir"' EXIT
mkdir -p "$dir" && cd "$dir" && echo $$ >alive && read -r key && base64 -d <<<"$key" >key && printf %s "$4" >serve || exit
echo "raylift-transfer-$1-$2" >mark
edit_keys add_key "restrict,command=\"bash $dir/serve\" $3 $(<mark)"
echo "$dir"
own_address
while read -r -t 60 _; do touch alive; done
