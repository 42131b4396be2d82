"""Usage and cost. `reports` reads the meter, and `storage_meter` records how long checkpoints were stored."""
