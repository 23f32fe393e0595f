# Usage: PATH [FILE_NAME]
# Writes the head's copies of the paths on standard input to the archive $parcel. Prints the kind, mode and link of each
# with its path, an empty field, and the files' hashes.
cd && cat >"$parcel.list" || exit
path=$1
if [ -n "${2-}" ]; then
  [ ! -d "$path" ] || path=$path/$2
  printf './%s\0' "${path##*/}" >"$parcel.list"
  path=${path%/*}/
fi
cd -- "$path" || exit
each() { xargs -0 -r bash -c 'find "${@:$0+1}" -maxdepth 0 "${@:1:$0}"' $# "$@" <"$parcel.list" 2>/dev/null; }
before=$(each ! -type d -printf '%i %C@' | cksum)
each \( -type d -o -type l -o -type f -readable \) -print0 |
  tar --null --no-recursion --hard-dereference -cf "$parcel" -T - || exit
each -printf '%y %m %l\0%p\0'
printf '\0'
each -type f -print0 | xargs -0 -r sha256sum 2>/dev/null
[ "$before" = "$(each ! -type d -printf '%i %C@' | cksum)" ] || { echo "the head's files are changing" >&2; exit 1; }
