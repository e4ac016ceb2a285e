"""Runs distributed jobs from tests, alike on CPU, under the simulator and on real GPUs. See docs/contributing.md."""

from tests.harness.jobs import Job, Jobs

__all__ = ["Job", "Jobs"]
