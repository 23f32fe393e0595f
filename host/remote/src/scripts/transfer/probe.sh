# These three find out whether two nodes have the same directory, as on a network file system.
put_probe() { : >"$1"; }
has_probe() { [ ! -e "$1" ] || echo yes; }
remove_probe() { rm -f "$1"; }
