# Functions on the controller whose files are in $dir. $program is raylift, and is empty on a head.
# There $read_profile is the shell text that reads the user's startup files. It needs show_controller.sh first.

# Sets $raylift, and on a head $run, which is short enough for ssh's sockets.
find_program() {
  raylift=("$program") run=
  [ -z "$program" ] || return 0
  run=${dir%/*/controller}/.run-$(printf %s "$dir" | cksum | cut -d ' ' -f 1)
  # The head's own profile may hold its credentials. A forwarded agent is not its own.
  raylift=(env -u SSH_AUTH_SOCK "RAYLIFT_RUNTIME_DIR=$run" bash --login --noprofile -c "$read_profile"'exec "$0" "$@"' "$dir/raylift")
}

# Every step may be repeated, so the controller has nothing to finish.
halt() {
  is_running keeper && kill -KILL -- "-$(<"$dir/keeper")"
  is_running pid && kill -KILL "$(<"$dir/pid")"
  for ((try = 0; try < 1000; try++)); do
    is_running keeper || is_running pid || return 0
    sleep 0.01
  done
  echo "it does not end"
  return 1
}

# A stream that was cut short is never unpacked.
receive() { # BYTES [FILE]
  local file=${2-bundle.tar}
  umask 077
  # An upload that has stalled may still hold the old file, which could then not be run.
  mkdir -p "$dir" && cd "$dir" && rm -f "$file" && cat >"$file" || { rm -f "$dir/$file"; return 1; }
  [ "$(wc -c <"$file")" -eq "$1" ] || { rm -f "$file"; echo "its files did not all arrive"; return 1; }
}

add() { # BYTES
  receive "$1" && tar -xf bundle.tar && rm bundle.tar
}

# Where nothing can be run from /var/tmp, the binary and its compiled plugins are links to the home directory.
place_binary() { # RECEIVED_BINARY
  local elsewhere
  chmod 700 "$1" || return
  [ -x "$1" ] && { mv -f "$1" raylift; return; }
  elsewhere=$(readlink raylift) || elsewhere=$HOME/.local/state/raylift/controllers/$HOSTNAME-$(printf %s "$dir" | cksum | cut -d ' ' -f 1)/raylift
  elsewhere=${elsewhere%/*}
  mkdir -p "$elsewhere/cache" home && mv -f "$1" "$elsewhere/raylift" || return
  [ -x "$elsewhere/raylift" ] || { echo "both /var/tmp and the home directory are mounted noexec"; return 1; }
  rm -rf raylift home/cache && ln -s "$elsewhere/raylift" raylift && ln -s "$elsewhere/cache" home/cache
}

install() { # BYTES (new | old) [RECEIVED_BINARY [PLUGIN_NAME]]
  local mask
  mask=$(umask)
  receive "$1" && halt || return
  rm -rf armed.json proven pause "$dir.removing" secrets home/config
  [ "$2" = old ] || rm -rf born one-job job job.json collected jobs restarting notes.json events.jsonl
  [ -z "${3-}" ] || place_binary "$3" || return
  [ -z "${4-}" ] || { mkdir -p home/data/plugins && mv -f plugin.new "home/data/plugins/$4.wasm"; } || return
  tar -xf bundle.tar && rm bundle.tar || return
  [ -s born ] || date +%s >born
  if [ -z "$program" ] && [ ! -e secrets/key ]; then
    [ -s key.pub ] || { rm -f key && ssh-keygen -q -t ed25519 -N '' -C '' -f key; } || return
    echo "key $(<key.pub)"
  fi
  umask "$mask"
}

# One entry serves all of a user's clusters on this host. It trusts only a directory that is the user's own.
boot_entry() {
  printf 'd=%s; test -O $d && test ! -L $d && for f in $d/*/controller/boot; do bash $f; done' "${dir%/*/controller}"
}

edit_crontab() { # [LINE]
  local lines
  command -v crontab >/dev/null || return
  # A table that cannot be read must not be replaced.
  lines=$(LC_ALL=C crontab -l 2>&1) || { [[ $lines == *"no crontab"* || $lines == *"No such file"* ]] && lines=; } || return
  if [[ $lines == *"# raylift-boot"* ]]; then [ -z "${1-}" ] || return 0; else [ -n "${1-}" ] || return 0; fi
  lines=$(grep -v '# raylift-boot$' <<<"$lines"; printf %s "${1-}")
  if [ -n "${lines//$'\n'/}" ]; then crontab - <<<"${lines#$'\n'}"; else crontab -r; fi &>/dev/null
}

boot_unit() { # TARGET [USER]
  local entry
  entry=$(boot_entry)
  printf '%s\n' '[Unit]' "Description=raylift's autoscalers" 'After=network-online.target' '[Service]' ${2:+"User=$2"} \
    'Type=oneshot' 'RemainAfterExit=yes' 'KillMode=process' "ExecStart=-/bin/sh -c '${entry//\$/\$\$}'" '[Install]' "WantedBy=$1"
}

add_unit() {
  local unit=raylift-boot-$UID.service own=$HOME/.config/systemd/user
  [ -d /run/systemd/system ] || return
  if systemctl --user show-environment && loginctl --no-ask-password enable-linger; then
    mkdir -p "$own" && boot_unit default.target >"$own/$unit" && systemctl --user enable "$unit"
  else
    boot_unit multi-user.target "$(id -un)" | sudo -n tee "/etc/systemd/system/$unit" && sudo -n systemctl enable "$unit"
  fi
} &>/dev/null

# Has the head's controller started at each boot. An allocation does not outlive its computer's.
start_at_boot() {
  local line
  [[ -z $program && $dir == /var/tmp/* ]] || return 0
  line="@reboot $(boot_entry) >/dev/null 2>&1 # raylift-boot"
  (umask 077 && { declare -p dir program read_profile && declare -f && echo boot; } >"$dir/boot.new") && mv "$dir/boot.new" "$dir/boot"
  if { grep -qsxE 'crond?' /proc/[0-9]*/comm && edit_crontab "$line"; } || add_unit || edit_crontab "$line"; then
    rm -f "$dir/no-boot"
  else
    : >"$dir/no-boot"
  fi
}

end_at_boot() {
  local unit=raylift-boot-$UID.service
  [ -e "$dir/boot" ] && rm "$dir/boot" || return 0
  compgen -G "${dir%/*/controller}/*/controller/boot" && return 0
  edit_crontab
  if [ -e "$HOME/.config/systemd/user/$unit" ]; then systemctl --user disable "$unit"; rm -f "$HOME/.config/systemd/user/$unit"; fi
  if [ -e "/etc/systemd/system/$unit" ]; then sudo -n systemctl disable "$unit" && sudo -n rm "/etc/systemd/system/$unit"; fi
} &>/dev/null

# A cluster that was stopped counts its age and its cost afresh.
boot() {
  is_running keeper && return
  [ ! -e "$dir.removing" ] || { rm -f "$dir/notes.json"; date +%s >"$dir/born"; }
  find_program
  launch
}

start() {
  find_program
  # This also compiles the plugin, so that the lasting process stays small.
  "${raylift[@]}" __controller load "$dir" </dev/null || return
  start_at_boot
  launch
}

launch() {
  # It runs the controller in the foreground, since a background job would pass on an ignored SIGINT.
  local keeper='dir=${!#}; echo $$ >"$dir/keeper"; for fd in {3..63}; do eval "exec $fd>&-"; done
    while [ -e "$dir/order.json" ]; do "$@" 2>"$dir/log" && break; sleep 1; done'
  cd / && set -m
  $(command -v setsid) bash -c "$keeper" raylift-keeper "${raylift[@]}" __controller run "$dir" </dev/null &>/dev/null &
  set +m
  for ((try = 0; try < 3000; try++)); do
    is_running pid && return
    sleep 0.01
  done
  tail -n 5 "$dir/log"
  return 1
}

prove() {
  find_program
  "${raylift[@]}" __controller prove "$dir" </dev/null && : >"$dir/proven"
}

accept() {
  find_program
  rm -f "$dir/accepted"
  "${raylift[@]}" __controller accept "$dir" </dev/null || return
  [ -e "$dir/accepted" ] || { echo 'it is too old to keep the results of a run; upgrade `raylift.controller_binary`'; return 1; }
}

# The watcher has the job's results.
collected() { # [removes]
  if [ -n "${1-}" ]; then : >"$dir/collected"; else rm -rf "$dir/job.json" "$dir/job"; fi
}

past() { # FILE
  [ ! -e "$dir/jobs/$1" ] || cat "$dir/jobs/$1"
}

# The mark of a removal is beside the directory, since on a head it must outlast that.
pause() { # [removing]
  [ -z "${1-}" ] || : >"$dir.removing"
  : >"$dir/pause"
}

stop() {
  halt && rm -f "$dir/born" "$dir/notes.json" "$dir.removing"
}

clean() {
  find_program
  end_at_boot
  if [ -n "$run" ]; then
    for socket in "$run"/*.ssh; do ssh -O exit -S "$socket" none; done 2>/dev/null
    rm -rf "$run"
  fi
  if [ -L "$dir/raylift" ]; then rm -rf "$(dirname "$(readlink "$dir/raylift")")"; fi
  rm -rf "$dir"
}

remove() { # [removing]
  halt && clean || return
  [ -n "${1-}" ] || rm -f "$dir.removing"
}

events() { # LINES [follow]
  [ -e "$dir/events.jsonl" ] || return 0
  [ -n "${2-}" ] || { tail -n "$1" "$dir/events.jsonl"; return; }
  tail -n "$1" -F "$dir/events.jsonl" 2>/dev/null &
  local follower=$!
  # Until the reader has left, or the controller is no more.
  { cat; kill "$follower"; } <&0 &>/dev/null &
  while [ -e "$dir/order.json" ] && kill -0 "$follower" 2>/dev/null; do sleep 1; done
  sleep 1
  kill "$follower" 2>/dev/null
  return 0
}

# Prints the end of each log of a set-up that it has done, with the file's name before each line.
logs() { # BYTES [FILE]
  local file
  for file in "$dir"/home/state/logs/*/*.log; do
    [ -e "$file" ] && [[ -z ${2-} || ${file##*/} == "$2" ]] || continue
    tail -c "$1" "$file" | name=${file##*/} awk '{print ENVIRON["name"] "/" $0}'
  done
  return 0
}

# Changes a file with each line of input.
beat() { # FILE
  while read -r _; do [ -d "$dir" ] && echo >"$dir/$1"; done
}
