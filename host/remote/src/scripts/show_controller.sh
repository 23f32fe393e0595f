# What is known of the controller whose files are in $dir.

is_running() { # PID_FILE
  local pid word words=
  read -r pid 2>/dev/null <"$dir/$1" || return
  if [ -d /proc/self ]; then
    while IFS= read -r -d '' word; do words+="$word "; done 2>/dev/null <"/proc/$pid/cmdline"
  else
    words="$(ps -ww -o args= -p "$pid") "
  fi
  [[ $words == *" __controller run $dir "* ]]
}

show() {
  echo "system $OSTYPE $HOSTTYPE"
  [ -e "$dir.removing" ] && echo "has removing"
  [ -d "$dir" ] || return 0
  [ -s "$dir/key.pub" ] && echo "key $(<"$dir/key.pub")"
  echo "now $(date +%s)"
  is_running keeper && echo kept
  if is_running pid; then echo runs; else echo "said $(tail -n 1 "$dir/log" 2>/dev/null)"; fi
  for file in order.json proven pause no-boot secrets/key; do [ -e "$dir/$file" ] && echo "has $file"; done
  for file in armed notes; do [ -s "$dir/$file.json" ] && printf '%s %s\n' "$file" "$(<"$dir/$file.json")"; done
  return 0
}
