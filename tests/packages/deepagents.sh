# The deepagents whose contract LangChain's standard sandbox tests describe. It runs on the libraries of .venv/frameworks.
folder=$TORPOR_TEST_TOOLS/deepagents-0.6.12
if [ ! -e "$folder.done" ]; then
    uv pip install --quiet --python .venv/bin/python --no-deps --target "$folder" deepagents==0.6.12
    touch "$folder.done"
fi
