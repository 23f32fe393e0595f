# Removing what a transfer has added to a host.
keys=~/.ssh/authorized_keys
edit_keys() { (mkdir -p ~/.ssh && exec 9<~/.ssh && { flock -w 5 9; "$@"; }) 2>/dev/null; }
leave_transfer() { # DIRECTORY
  find "$1" -mindepth 1 ! -name mark ! -name alive -delete 2>/dev/null
  # A full home keeps the line. It then runs a script that is gone, and the mark stays for another try.
  [ -s "$1/mark" ] && grep -qs " $(<"$1/mark")\$" "$keys" &&
    ! edit_keys sed -i --follow-symlinks "/ $(<"$1/mark")\$/d" "$keys" || rm -rf "$1"
}
