# Usage: TOOL...
# Prints what a node lacks and what it runs, as lines of a keyword and a value.
for tool; do command -v "$tool" >/dev/null || echo "missing $tool"; done
python=$(command -v python || command -v python3) || exit 0
"$python" -c '
import importlib.metadata, platform
print("python", platform.python_version())
print("ray", importlib.metadata.version("ray"))' 2>/dev/null
exit 0
