# Usage: DIRECTORY
# Unpacks Debian 13's Slurm, with the libraries that this system lacks for it. It installs nothing.
set -euo pipefail
target=$1 work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
. /etc/os-release
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $VERSION_CODENAME" | sort -u | tail -n 1)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?run apt-get update first} trixie main" >sources.list
mkdir -p lists/partial archives/partial
cat >apt.conf <<END
Dir::Etc::SourceList "$work/sources.list"; Dir::Etc::SourceParts "-"; Dir::State::Lists "$work/lists"; Dir::Cache "$work";
APT::Sandbox::User "root"; Debug::NoLocking "true";
END
apt-get -qq -c apt.conf update
apt-get -qq -c apt.conf install --download-only --yes --no-install-recommends slurm-wlm
for package in archives/*.deb; do dpkg-deb --extract "$package" "$target"; done
