# Usage: STAGING_DIRECTORY ADOPTING
# Prints three lines: Ray's token, the applied config and, when adopting, the config of `ray up`. A line for
# each deferred action follows, with the seconds since its waiting process was last heard from, and one for Ray's TLS files.
first() {
  for file; do [ -s "$file" ] && [ -r "$file" ] && { text=$(<"$file"); printf %s "${text//[$'\r\n']/}"; break; }; done
  echo
}
first "$node/own_token" "$state/token" "$node/auth_token" "$1/~/.ray/auth_token" "$shared_token"
first "$state/applied.json"
if [ -n "$2" ]; then first "$1/~/ray_bootstrap_config.yaml" ~/ray_bootstrap_config.yaml; else echo; fi
[ -s "$node/tls" ] && echo "tls $(first "$node/tls")"
for file in "$deferred"/*; do
  [ -s "$file" ] && echo "deferred $(($(date +%s) - $(date -r "$file" +%s))) $(first "$file")"
done
