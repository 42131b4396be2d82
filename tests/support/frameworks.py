"""The environment that holds the agent frameworks, which tests/packages/frameworks.sh makes."""

from pathlib import Path

FRAMEWORKS = Path(__file__).parents[2] / ".venv/frameworks/bin"
