# Sourced by the launch scripts, with their arguments. Sets `root`, `PYTHON` and the array `log_flags`.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ -n ${PYTHON:-} ]]; then
    :
elif [[ -n ${VIRTUAL_ENV:-} ]]; then
    PYTHON=$VIRTUAL_ENV/bin/python
elif [[ -n ${CONDA_PREFIX:-} && ${CONDA_DEFAULT_ENV:-} != base ]]; then # conda activates base by default
    PYTHON=$CONDA_PREFIX/bin/python
elif [[ -x $root/.venv/bin/python ]]; then
    PYTHON=$root/.venv/bin/python
else
    PYTHON=python3
fi

log_flags=(--log-dir "${LOG_DIR:-$root/logs}")
for argument; do
    [[ $argument != --log-dir && $argument != --log-dir=* ]] || log_flags=()
done
