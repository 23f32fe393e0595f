# Usage: DIRECTORY
# Tells a Python session where the bridge's files are, and lasts as long as that session serves.
[ -p "$1/request" ] || { echo "the Python session has ended"; exit 1; }
pwd >"$1/request" && exec cat "$1/alive"
