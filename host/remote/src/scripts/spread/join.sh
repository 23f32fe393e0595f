# Usage: TRANSFER HOST_NUMBER PUBLIC_KEY SERVE_SCRIPT
# Makes this host a part of a transfer for as long as a line arrives every minute. The first line has the private key.
umask 077
dir=$state/transfer-$1
add_key() { { [ -z "$(tail -c 1 "$keys")" ] || echo; echo "$1"; } >>"$keys"; }
# A host that lost its power has left these behind.
for old in $(find "$state"/transfer-*/alive -mmin +2 2>/dev/null); do leave_transfer "${old%/*}"; done
# sshd sets this under a `ForceCommand`, which would run in place of the key's own command.
[ -z "${SSH_ORIGINAL_COMMAND-}" ] || { read -r _; printf 'forced\n\n'; exit; }
trap 'leave_transfer "$dir"' EXIT
mkdir -p "$dir" && cd "$dir" && echo $$ >alive && read -r key && base64 -d <<<"$key" >key && printf %s "$4" >serve || exit
echo "raylift-transfer-$1-$2" >mark
edit_keys add_key "restrict,command=\"bash $dir/serve\" $3 $(<mark)"
echo "$dir"
own_address
while read -r -t 60 _; do touch alive; done
