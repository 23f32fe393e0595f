# Runs the head's keeper, and does its cleaning up if it is killed.
trap : TERM HUP INT
sh .raylift/bin/python .raylift/node.py keep
status=$?
[ "$status" -le 128 ] || { sh .raylift/bin/python .raylift/node.py clean; echo "its keeper was killed"; }
exit "$status"
