# Prints the address and the port at which other hosts of its network reach this one, and the user.
read -r _ _ address port <<<"${SSH_CONNECTION-}"
case $address in '' | 127.* | ::1) read -r address _ < <(hostname -I) ;; esac
echo "${address#::ffff:} ${port:-22} $(id -un)"
