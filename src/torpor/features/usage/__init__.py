"""Usage and cost. `reports` reads the meter."""
