# Prints the version of the Python that has this host's Ray, and then its packages as requirements.
for python in "$(dirname "$(command -v ray)")/python" python3 python; do
  "$python" -c '
import importlib.metadata as metadata, platform, re
metadata.version("ray")
print(platform.python_version())
for package in metadata.distributions():
    pin = "%s==%s" % (package.metadata["Name"], package.version)
    # uv refuses the whole list for one version such as the `1.1build1` of a system package.
    if re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?==\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?", pin):
        print(pin)' 2>/dev/null && exit
done
echo "no Python on PATH has Ray" >&2
exit 1
