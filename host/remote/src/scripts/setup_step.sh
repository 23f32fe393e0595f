# Read before each setup command in an allocation. A command that exports variables runs on every node, and
# later commands get them. Any other command runs once for the cluster, since its nodes share their home.
raylift_mark=$RAYLIFT_SHARED/setup/$RAYLIFT_SETUP_STEP
mkdir -p "${raylift_mark%/*}" || exit
for raylift_name in "$RAYLIFT_SHARED"/setup/*; do
  [ "$raylift_name" = "${raylift_mark%/*}" ] || command rm -rf "$raylift_name"
done
# Some shared file systems have no locks.
exec 7>>"$raylift_mark.lock"
flock 7 2>/dev/null
if [ -e "$raylift_mark" ]; then
  echo "This has been run for the cluster already."
  exit 0
fi

declare -A raylift_before
for raylift_name in $(compgen -e); do raylift_before[$raylift_name]=${!raylift_name}; done

raylift_changes() {
  local raylift_name
  for raylift_name in $(compgen -e); do
    case $raylift_name in _ | PWD | OLDPWD | SHLVL) ;; *)
      [[ ${raylift_before[$raylift_name]+set} && ${raylift_before[$raylift_name]} == "${!raylift_name}" ]] ||
        printf 'export %s=%q\n' "$raylift_name" "${!raylift_name}"
      ;;
    esac
  done
  for raylift_name in "${!raylift_before[@]}"; do
    [ "${!raylift_name+set}" ] || echo "unset $raylift_name"
  done
}

raylift_finish() {
  local raylift_status=$? raylift_changed
  set +eux
  raylift_changed=$(unset IFS; raylift_changes)
  if [ "$raylift_status" = 0 ] && [ -n "$raylift_changed" ]; then
    printf '%s\n' "$raylift_changed" >>"$RAYLIFT_SCRATCH/setup-variables"
  elif [[ $raylift_status == 0 && $raylift_mark != *.each ]]; then
    : >>"$raylift_mark"
  fi
  # A program that the command has left running would hold on to the lock.
  flock -u 7 2>/dev/null
  exit "$raylift_status"
}
trap raylift_finish EXIT
