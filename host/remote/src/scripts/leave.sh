# Removes what raylift wrote for this node. It may be repeated.
leaving=$node/auth_token.leaving
[ ! -e "$node/auth_token" ] || mv -f "$node/auth_token" "$leaving" || exit
# Of the nodes that share a home, the last to leave takes the shared token along.
if [ -s "$leaving" ] && written=$(receipt <"$leaving") && [ -e "$written" ] &&
  ! grep -qsxFf "$leaving" "$nodes"/*/auth_token; then
  [ "$(cat "$shared_token" 2>/dev/null)" != "$(<"$leaving")" ] || rm -f "$shared_token" || exit
  rm -f "$written"
fi
if [ -s "$node/bootstrap" ] && [ "$(cat ~/ray_bootstrap_config.yaml 2>/dev/null)" = "$(<"$node/bootstrap")" ]; then
  rm -f ~/ray_bootstrap_config.yaml
fi
rm -rf "$node" 2>/dev/null || { chmod -R u+w "$node" && rm -rf "$node"; }
