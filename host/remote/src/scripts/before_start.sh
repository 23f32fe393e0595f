# Usage: (head | worker)
# Input is three lines, each of which may be empty: the token that a head had, a new token, and the
# head's bootstrap config. The script that stands in for `ray stop` follows. Prints the token in force.
umask 077
IFS= read -r earlier && IFS= read -r token && IFS= read -r config && mkdir -p "$node" || exit
cat >"$node/stop-ray" || exit
[ ! -e "$node/session" ] || mv "$node"/{session,earlier-session}
rm -f "$node"/{ray-variables,own_token,tls}
adopted=
[ -e "$node/gcs" ] && adopted=yes && rm "$node/gcs"

# One from `ray up` may be that of another cluster with this home.
bootstrap=$HOME/ray_bootstrap_config.yaml
if [ "$1" = head ] && { [ ! -e "$bootstrap" ] || [ -n "$adopted" ] || grep -q '"type":"readonly"' "$bootstrap"; }; then
  printf %s "$config" | tee "$node/bootstrap" >"$bootstrap" || exit
fi

[ -n "$token" ] || exit 0
if [ "$1" = head ]; then
  users_own=$(cat "$shared_token" 2>/dev/null)
  [ -e "$(printf %s "$users_own" | receipt)" ] && users_own=
  earlier=${earlier:-$(cat "$node/auth_token" 2>/dev/null)}
  token=${earlier:-${users_own:-$token}}
fi
printf %s "$token" >"$node/auth_token" || exit
# For drivers that raylift does not start. Of hosts that share a home, the first one writes it.
if [ ! -e "$shared_token" ]; then
  mkdir -p ~/.ray && : >"$(receipt <"$node/auth_token")" || exit
  (set -o noclobber && printf %s "$token" >"$shared_token") 2>/dev/null
fi
printf %s "$token"
