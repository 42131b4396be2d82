"""Back ends for agent frameworks, one module each. A module needs the extra of its framework."""
