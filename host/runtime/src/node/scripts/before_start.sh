# Usage: (head | worker), with a token on the first line of input, which may be empty, and for the
# head its bootstrap config after it. Prints the token in force: a head keeps one that it has.
umask 077
IFS= read -r token
[ "$1" = head ] && { cat >~/ray_bootstrap_config.yaml || exit; }
[ -n "$token" ] || exit 0
present=$(cat ~/.ray/auth_token 2>/dev/null)
if [ "$1" = head ] && [ -n "$present" ]; then
  token=$present
elif [ "$present" != "$token" ]; then
  mkdir -p ~/.ray && printf %s "$token" >~/.ray/auth_token || exit
fi
printf %s "$token"
