# Finds the token, the TLS files and the directory that the start commands gave Ray, and keeps them for later commands on this node.
# Prints the token, and on a second line the certificate, the key and the authority in base64. Either line may be empty.
find_raylet || exit 0
declare -A has
while IFS= read -r -d '' pair; do
  case $pair in RAY_AUTH_TOKEN* | RAY_USE_TLS=* | RAY_TLS_*) has[${pair%%=*}]=${pair#*=} ;; esac
done <"$raylet/environ"
cd "$raylet/cwd" 2>/dev/null
umask 077
mkdir -p "$node" && exec 3>"$node/ray-variables" || exit
find_session
# What jobs wrote before a restart moves to the new session, where downloads look for it. `.raylift` marks a whole package.
packages=runtime_resources/working_dir_files
if read -r before 2>/dev/null <"$node/earlier-session" && [ "$before" != "$session" ]; then
  for mark in "$before/$packages"/*/.raylift; do
    [ -O "$mark" ] && mkdir -p "$session/$packages" && mv -n "${mark%/*}" "$session/$packages/"
  done 2>/dev/null
fi
echo "$session" >"$node/session"
# `ray.init()` looks for a running cluster only in the default directory, and would start one of its own.
if [ "${session%/*}" != /tmp/ray ] && address=$(tr '\0' '\n' <"$raylet/cmdline" | grep -m 1 ^--gcs-address=); then
  printf 'export RAY_ADDRESS=${RAY_ADDRESS:-%q}\n' "${address#*=}" >&3
fi

token=${has[RAY_AUTH_TOKEN]:-$(cat "${has[RAY_AUTH_TOKEN_PATH]:-/dev/null}" 2>/dev/null)}
if [ -n "$token" ] && [ "$token" != "$(cat "$node/auth_token" 2>/dev/null)" ]; then
  printf %s "$token" | tee "$node/own_token"
  printf 'export RAY_AUTH_TOKEN_PATH=%q\n' "$node/own_token" >&3
fi
echo

case ${has[RAY_USE_TLS]-} in 1 | [Tt]rue | TRUE) ;; *) exit 0 ;; esac
echo 'export RAY_USE_TLS=1' >&3
for name in RAY_TLS_SERVER_CERT RAY_TLS_SERVER_KEY RAY_TLS_CA_CERT; do
  file=$(readlink -f "${has[$name]-}") && text=$(base64 <"$file") || exit
  printf 'export %s=%q\n' "$name" "$file" >&3
  printf '%s ' "${text//$'\n'/}"
done
