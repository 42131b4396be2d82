"""The built-in image `dev`. Building it takes minutes, so the usual run leaves out Debian's packages."""

import pytest
from support.commands import out

from torpor import Sandbox
from torpor.features.images import dev
from torpor.features.images.catalogue import BASE_CONFIG

NODE_AND_UV = """set -e
mkdir tool
echo '{"name": "tool", "version": "1.0.0", "bin": "tool.js"}' > tool/package.json
printf '#!/usr/bin/env node\\nconsole.log(parseInt(process.versions.node))' > tool/tool.js
npm install --global --offline --silent ./tool
bash -lc tool
uv venv -q
.venv/bin/python -c 'print("uv")'
"""
FROM_DEBIAN = """set -e
printf '#include <Python.h>\\nint main(void) { puts("c"); }' > a.c
printf '#include <cstdio>\\nint main() { std::puts("c++"); }' > b.cc
make -s a b CFLAGS="$(pkg-config --cflags python3)"
./a; ./b; rg -l puts a.c; jq -r .name tool/package.json
for each in patch unzip xz less ssh rsync vi "$EDITOR"; do command -v "$each" > /dev/null; done
"""


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_the_recipe_installs_node_and_uv(sandbox):
    step, settings = dev.RECIPE.steps
    sandbox.exec([*step.command[:4], "true"], user="root", check=True, timeout=900)  # in place of apt
    assert out(sandbox, NODE_AND_UV, env=settings.applied_to(BASE_CONFIG).env).split() == ["26", "uv"]


@pytest.mark.stress
def test_it_has_what_a_coding_agent_expects(new_home):
    new_home()  # another test gives the name to an image of its own
    sandbox = Sandbox.create(image="dev", egress=[])
    assert out(sandbox, NODE_AND_UV + FROM_DEBIAN).split() == ["26", "uv", "c", "c++", "a.c", "tool"]
