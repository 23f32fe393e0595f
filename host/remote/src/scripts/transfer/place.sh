discard() { # DIRECTORY
  rm -rf "$1" 2>/dev/null || { chmod -R u+rwX "$1" && rm -rf "$1"; }
}

# Unpacks the archive on standard input into $work, which goes when the script ends.
unpack() { # [TEMPLATE]
  work=$(mktemp -d "$@") && trap 'discard "$work"' EXIT && tar --no-same-owner -C "$work" -xpf -
}

# Writes the files as an rsync from the user's machine does, so that none is ever half there.
place() { # UNPACKED DIRECTORY
  (cd "$1" && find . -mindepth 1 -print0) | rsync -lpt --ignore-times --from0 --files-from=- --no-implied-dirs "$1/" "$2/"
}

# A single file is the only one in its archive.
place_archive() { # ARCHIVE DIRECTORY MODE [FILE_NAME [RSYNC_FLAG]]
  shopt -s dotglob
  if [ -n "${4-}" ]; then
    unpack "$1.XXXXXX" <"$1" && mkdir -p -m "$3" "$2" && rsync -lpt --ignore-times ${5-} "$work"/* "$2/$4"
  elif [ -d "$2" ]; then
    unpack "$1.XXXXXX" <"$1" && place "$work" "$2"
  else
    mkdir -p "${2%/*}/" && unpack "${2%/*}/.raylift-XXXXXX" <"$1" && chmod "$3" "$work" || return
    # A node that shares this disk may have been quicker.
    mv -T "$work" "$2" 2>/dev/null || place "$work" "$2"
  fi
}
