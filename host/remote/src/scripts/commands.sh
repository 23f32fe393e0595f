# Usage: COMMAND_MARK [any-user]
# Prints the label of each command that raylift has started here, and that is still running.
# The label is in the arguments of the command's shell, which can be read also for a container's root.
if [ -d /proc/self ]; then
  for path in $(grep -lsx bash /proc/[0-9]*/comm); do
    [ -n "${2-}" ] || [ -O "$path" ] || continue
    mapfile -t words < <(tr '\0' '\n' <"${path%comm}cmdline")
    # On this machine a second shell has the label, and notices the command's end a moment late.
    [ "${words[3]-}" = raylift-watches ] && [ ! -e "/proc/${words[4]}/exe" ] || printf '%s\n' "${words[@]}"
  done 2>/dev/null
else
  ps -xww -o ucomm= -o args= | grep '^bash '
fi | grep -ao "raylift-command:$1:[0-9a-f:]*" | sort -u
exit 0
