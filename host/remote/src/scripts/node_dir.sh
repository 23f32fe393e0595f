# Takes the node's name from $1. Its directory is in the home, so that it outlasts a sweep of /var/tmp.
nodes=$HOME/.local/state/raylift/nodes
node=$nodes/$1 node_name=$1
shift
shared_token=$HOME/.ray/auth_token
# The file that says that raylift wrote the token on standard input to $shared_token.
receipt() { echo "$nodes/.wrote-$(cksum | cut -d ' ' -f 1)"; }
