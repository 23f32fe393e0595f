# The large files of a controller. The head keeps the last of each kind, compressed, for later launches.
cache=~/.cache/raylift/controller

decompress() { # FILE KIND
  local program=gzip
  [[ $1 != *.xz ]] || program=xz
  rm -f "$2.new"
  "$program" -dc <"$1" >"$2.new" || { rm -f "$2.new"; return 1; }
}

# Prints `restored`, or else the best compression that this host can read.
restore() { # KIND DIGEST
  local file
  umask 077
  mkdir -p "$dir" && cd "$dir" || return
  for file in "$cache/$1-$2".{xz,gz}; do
    [ -e "$file" ] && decompress "$file" "$1" 2>/dev/null && { echo restored; return; }
  done
  if xz --version &>/dev/null; then echo xz; else echo gz; fi
}

upload() { # KIND DIGEST (xz | gz) SHA256
  local file=$1-$2.$3 other
  umask 077
  cd "$dir" || return
  for other in "$1"-*.?z; do [ "$other" = "$file" ] || rm -f "$other"; done
  # An upload that has stalled may still write to the old file.
  [ ! -e "$file" ] || { cp "$file" "$file.copy" && mv "$file.copy" "$file"; } || rm -f "$file" "$file.copy"
  receive_pieces "$file" "$4" || return
  decompress "$file" "$1" || { rm -f "$file"; return 1; }
  { mkdir -p "$cache" && rm -f "$cache/$1"-* && cp "$file" "$cache/$1-draft.$$" && mv "$cache/$1-draft.$$" "$cache/$file"; } 2>/dev/null
  rm -f "$file" "$cache/$1-draft.$$"
}
