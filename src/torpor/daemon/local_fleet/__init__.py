"""A whole fleet on one machine, for trying, testing and measuring."""

from pathlib import Path

JOB = Path(__file__).with_name("torpor.nomad.hcl")
