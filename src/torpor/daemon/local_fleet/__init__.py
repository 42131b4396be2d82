"""A whole fleet on one machine, for trying, testing and measuring.

`fleet` runs the Nomad job, `services` runs PostgreSQL and SeaweedFS, and `isolation` confines the latter.
"""

from pathlib import Path

JOB = Path(__file__).with_name("torpor.nomad.hcl")
