# Usage: STAGING_DIRECTORY ADOPTING
# Prints three lines: Ray's token, the applied config and, when adopting, the config of `ray up`.
first() {
  for file; do [ -s "$file" ] && [ -r "$file" ] && { text=$(<"$file"); printf %s "${text//[$'\r\n']/}"; break; }; done
  echo
}
first "$state/token" "$1/~/.ray/auth_token" ~/.ray/auth_token
first "$state/applied.json"
if [ -n "$2" ]; then first "$1/~/ray_bootstrap_config.yaml" ~/ray_bootstrap_config.yaml; else echo; fi
