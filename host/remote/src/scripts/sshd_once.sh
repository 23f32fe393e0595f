# Usage: PUBLIC_KEY
# Serves one SSH connection on its input and output. The node gains no login that outlasts it.
sshd=$(PATH=$PATH:/usr/sbin:/sbin command -v sshd) || { echo "the node has no sshd program" >&2; exit 1; }
directory=$(mktemp -d) || exit
trap 'rm -rf "$directory"' EXIT
printf '%s\n' "$1" >"$directory/allowed"
ssh-keygen -q -t ed25519 -N '' -f "$directory/host" </dev/null >&2 || exit
# Only root can use PAM, and without it root is refused where its password is locked.
[ "$EUID" = 0 ] && pam=yes || pam=no
"$sshd" -i -e -f /dev/null -h "$directory/host" -o "AuthorizedKeysFile $directory/allowed" -o "UsePAM $pam" \
  -o "AuthenticationMethods publickey" -o "StrictModes no" -o "LogLevel ERROR" -o "PrintLastLog no" \
  -o "AcceptEnv LANG LC_*" -o "Subsystem sftp internal-sftp"
