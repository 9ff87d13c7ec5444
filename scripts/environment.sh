# Sourced by the other scripts: makes .venv in the project's root, once for each change of its requirements.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if nvidia-smi -L >/dev/null 2>&1; then runtime=gpu; else runtime=cpu; fi
wanted="$runtime $root $(cat "$root/pyproject.toml" "$root/scripts/constraints.txt" | cksum)"
if [ "$(cat "$root/.venv/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing onnxval[$runtime,dev] into $root/.venv" >&2
    "${PYTHON:-python3}" -m venv --clear "$root/.venv"
    "$root/.venv/bin/python" -m pip install --quiet --no-compile --constraint "$root/scripts/constraints.txt" \
        --editable "$root[$runtime,dev]"
    echo "$wanted" >"$root/.venv/installed"
fi
# Most of torch is never imported, so modules are compiled on first use, and every worker needs them cached.
unset PYTHONDONTWRITEBYTECODE
export PATH="$root/.venv/bin:$PATH"
