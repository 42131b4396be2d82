# Vite, which the hot reload test runs in a guest.
folder=$TORPOR_TEST_TOOLS/vite
if [ ! -e "$folder/done" ]; then
    mkdir -p "$folder"
    echo '{"private": true, "type": "module"}' > "$folder/package.json"
    PATH=$TORPOR_TEST_TOOLS/conda/bin:$PATH npm install --silent --no-audit --no-fund --prefix "$folder" vite@7
    touch "$folder/done"
fi
