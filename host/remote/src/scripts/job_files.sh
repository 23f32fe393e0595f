# Usage: TEMP_DIR FUNCTION ARGUMENT...
# The files that jobs have written in their working directories. Fields of input and output end with a NUL.
find_session "$1"
packages=$session/runtime_resources/working_dir_files
# On the head: the files of removed workers, and notes on those that could not be kept.
kept=$node/job-files

# raylift ends a package with the directory `.raylift`, so what has changed since is not from the package.
written() { # PATH...
  local newer=()
  [ -d .raylift ] && newer=(-cnewer .raylift)
  [ -z "${since-}" ] || newer=(-newerct "@$since")
  find -H "$@" -name __pycache__ -prune -o \( -type f -o -type l \) "${newer[@]}" -print0 2>/dev/null
}

# Prints, for each directory that has the job's files, the removed worker that it came from or `-`, the directory,
# the files and an empty field. The PACKAGE `~` is the home directory. Removed workers come latest first.
list() { # PACKAGE START_TIME PATH...
  local directory owner directories=("$HOME") since=$2
  if [ "$1" != '~' ]; then
    directories=() since=
    for directory in "$kept"/*/"$1"; do directories=("$directory" "${directories[@]}"); done
    directories=("$packages/$1" "${directories[@]}")
  fi
  for directory in "${directories[@]}"; do
    cd "$directory" 2>/dev/null || continue
    owner=${directory%/*} && owner=${owner##*/}
    [[ $directory == "$kept"/* ]] || owner=-
    printf '%s\0' "${owner#*@}" "$directory"
    written "${@:3}"
    printf '\0'
  done
}

losses() { # PACKAGE SINCE
  local time package text
  [ -e "$kept/lost" ] || return 0
  while read -r time package text; do
    [ "$time" -ge "$2" ] && [[ $package == "$1" || ($package == '*' && $1 != '~') ]] && echo "$text"
  done <"$kept/lost"
  return 0
}

# Input is pairs of a file and its name in a new directory, which is printed.
stage() {
  local file name staged target up
  staged=$(mktemp -d "$session/raylift-download.XXXXXX" 2>/dev/null || mktemp -d) || exit
  while IFS= read -r -d '' file && IFS= read -r -d '' name; do
    up=${name//[^\/]/} name=$staged/$name
    [ -d "${name%/*}" ] || mkdir -p "${name%/*}" || exit
    if [ -f "$file" ]; then
      ln -L "$file" "$name" 2>/dev/null || cp -Lp "$file" "$name"
    elif target=$(readlink "$file"); then
      # A link into the working directory must lead to the same place in the copy.
      [[ $target == /*/working_dir_files/*/* ]] && target=${up//\//..\/}${target#/*/working_dir_files/*/}
      ln -s -- "$target" "$name"
    fi || [ ! -e "$file" ] || { rm -rf "$staged"; exit 1; }
  done
  printf %s "$staged"
}

# Prints a line with the size in KiB and the packages. If there are any and the input is `yes`, a tar archive follows.
pack() {
  local package names=() answer
  [ -d "$session" ] || { echo missing; exit; }
  cd "$packages" 2>/dev/null && files=$(mktemp) || { echo 0; exit; }
  trap 'rm -f "$files"' EXIT
  for package in */; do
    package=${package%/}
    [ -d "$package" ] || continue
    (cd "$package" && written .) | while IFS= read -r -d '' name; do printf '%s\0' "$package/${name#./}"; done >"$files.one"
    [ -s "$files.one" ] && names+=("$package") && cat "$files.one" >>"$files"
    rm -f "$files.one"
  done
  [ -s "$files" ] || { echo 0; exit; }
  echo "$(xargs -0 du -k <"$files" | awk '{sum += $1} END {print sum + 1}') ${names[*]}"
  read -r answer && [ "$answer" = yes ] || return 0
  tar --null -T "$files" -cf -
}

# A host may join again, and then has only new files to give.
mark_kept() { # PACKAGE...
  local package
  for package; do mkdir -p "$packages/$package/.raylift" && touch "$packages/$package/.raylift"; done
}

# Prints `yes` if the files would leave as much room as they take, or 10 GiB, and otherwise `no`.
has_room() { # KIB
  local spare=$(($1 < 10 << 20 ? $1 : 10 << 20))
  (umask 077 && mkdir -p "$kept") && [ "$(df -Pk "$kept" | awk 'NR == 2 {print $4}')" -gt $(($1 + spare)) ] && echo yes || echo no
}

# Prints `yes` and unpacks the input, if the disk has room.
unpack() { # WORKER KIB
  local directory=$kept/$(date +%s)-$$@$1
  [ "$(has_room "$2")" = yes ] || { echo no; exit; }
  echo yes
  # `list` does not see a hidden directory, so a copy that breaks off is never taken for the files.
  local draft=$kept/.$$
  mkdir "$draft" && tar -C "$draft" -xf - && mv "$draft" "$directory" || { rm -rf "$draft"; exit 1; }
}

old_log() { # JOB BYTES
  local log latest=
  for log in "${session%/*}"/session_[0-9]*/logs/"job-driver-$1.log"; do [ -O "$log" ] && latest=$log; done
  [ -z "$latest" ] || tail -c "$2" "$latest"
}

note_loss() { # TEXT PACKAGE...
  local package
  (umask 077 && mkdir -p "$kept") || exit
  for package in "${@:2}"; do echo "$(date +%s) $package $1"; done >>"$kept/lost"
}

"${@:2}"
