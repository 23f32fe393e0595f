# All that a transfer's key can do: read a part of one of its files, which may still be arriving.
refuse() { echo "This key only reads the files of a transfer that is running." >&2; exit 1; }
cd "${0%/*}" && [ -n "$(find alive -mmin -2)" ] || refuse
[[ $SSH_ORIGINAL_COMMAND =~ ^([0-9a-f]{32})\ (0|[1-9][0-9]*)\ ([0-9]+)$ ]] || refuse
name=${BASH_REMATCH[1]} offset=${BASH_REMATCH[2]} length=${BASH_REMATCH[3]}
until [ "$(wc -c <"$name")" -ge "$offset" ]; do [ -e alive ] && sleep 0.1 || exit; done 2>/dev/null
printf '\nraylift-output\n'
head -c "$length" < <(exec tail -c "+$((offset + 1))" -s 0.1 -f --pid="$(<alive)" "$name" </dev/null 2>&-)
