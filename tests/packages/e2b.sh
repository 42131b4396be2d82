# E2B's published SDKs and two frameworks that use them. Their pins conflict, so each has an environment.
python_with() {
    local folder=$TORPOR_TEST_TOOLS/e2b/$1
    shift
    [ "$(cat "$folder/done" 2> /dev/null)" != "$*" ] || return 0
    uv venv --quiet --clear --no-project --python .venv/bin/python "$folder"
    uv pip install --quiet --no-config --python "$folder/bin/python" "$@"
    echo "$*" > "$folder/done"
}
python_with 2.45 e2b==2.45.1
python_with 2.31 e2b==2.31.0 'openai-agents[e2b]==0.28.0'
python_with smolagents 'smolagents[e2b]==1.26.0' e2b-code-interpreter==2.11.15

folder=$TORPOR_TEST_TOOLS/e2b/npm
if [ ! -e "$folder/done" ]; then
    mkdir -p "$folder"
    echo '{"private": true, "type": "module"}' > "$folder/package.json"
    PATH=$TORPOR_TEST_TOOLS/conda/bin:$PATH npm install --silent --no-audit --no-fund --prefix "$folder" \
        e2b@2.62.1 @e2b/code-interpreter@2.9.1
    touch "$folder/done"
fi
