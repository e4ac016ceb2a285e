"""The Python side of the backend: settings, the job's start, and the creator that torch calls."""
