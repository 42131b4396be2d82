# Pyright, from its makers' package. The one on PyPI is a wrapper that downloads at run time.
folder=$TORPOR_TEST_TOOLS/pyright
version=1.1.414
if [ "$(cat "$folder/done" 2> /dev/null)" != "$version" ]; then
    mkdir -p "$folder"
    echo '{"private": true}' > "$folder/package.json"
    PATH=$TORPOR_TEST_TOOLS/conda/bin:$PATH npm install --silent --no-audit --no-fund --prefix "$folder" "pyright@$version"
    echo "$version" > "$folder/done"
fi
