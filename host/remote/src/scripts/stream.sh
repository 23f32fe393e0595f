# Runs a shell line whose connection cannot close its input alone, and does not end it when it is lost.
# The input is the line and a NUL, then pieces that each follow a line with their size, and then a size of 0.
# Once the input itself ends, the connection is gone. The pause lets a line that has just finished end by itself.
IFS= read -r -d '' line || exit
exec < <(
  exec 2>/dev/null
  while read -r size && [ "$size" != 0 ]; do dd bs="$size" count=1 iflag=fullblock status=none; done
  exec >&-
  read -r
  sleep 1
  kill -HUP 0
)
relay=$!
bash --norc -c "$line"
status=$?
kill $relay 2>/dev/null
exit $status
