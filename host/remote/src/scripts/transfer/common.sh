# Usage: STORE TRASH FUNCTION ARGUMENT...
# The start of every script on the node's side of a copy. STORE holds the upload records. It and TRASH may be empty for
# the usual places. Fields of input and output end with a NUL.
store=${1:-$HOME/.local/state/raylift}
all_trash=${2:-$store/trash}
hasher=(sha256sum)
command -v sha256sum >/dev/null || hasher=(shasum -a 256)
