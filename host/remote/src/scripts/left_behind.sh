# Usage: CLUSTER TEMP_DIR MOUNT...
# Prints what a cluster leaves on a host that stays on, as lines of a keyword and a path.
rm -f ~/.cache/raylift/first."$1".*
rmdir ~/.cache/raylift 2>/dev/null
show() { [ -e "$2" ] && echo "$1 ${2/#"$HOME"/\~}"; }
find_session "$2"
show logs "${session%/*}"
show environments ~/.local/share/raylift
show controller ~/.cache/raylift/controller
show trash ~/.local/state/raylift/trash
for mount in "${@:3}"; do
  [[ $mount == /* ]] && show mount "$mount" || show mount "$HOME/${mount#\~/}"
done
exit 0
