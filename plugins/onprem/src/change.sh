# Takes, tags or releases the host's claim. It needs `claim.sh` first.
case $action in
claim)
  take "$3"
  back_up
  show || fail "cannot write $claim"
  ;;
tag)
  # A host that `ray up` started has no claim until it is first tagged.
  [ -e "$claim" ] || case $3 in *'"ray-cluster-name"'*) take "$3" ;; esac
  ours || { echo gone; exit; }
  writable
  printf '%s\n' "$3" >>"$claim/tags" || exit
  back_up
  ;;
release)
  ours || exit 0
  writable
  rm -rf "$backup"
  mv -T "$claim" "$claim.$$" && rm -rf "$claim.$$" || exit
  ;;
esac
exit 0
