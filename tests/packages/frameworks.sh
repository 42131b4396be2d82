# .venv/frameworks: Torpor with every extra, and the frameworks' own suites. Harbor needs Python 3.12.
python=$TORPOR_TEST_TOOLS/python3.12
if [ ! -e "$python.done" ]; then
    uv run --quiet --python .venv/bin/python --script scripts/install-conda.py "$python" 'python 3.12.*'
    touch "$python.done"
fi
# The tests import a small part of these packages, so compiling all of them would cost more than it saves.
UV_PROJECT_ENVIRONMENT=.venv/frameworks uv sync --quiet --frozen --no-compile-bytecode \
    --python "$python/bin/python" --all-extras --no-dev --group frameworks
