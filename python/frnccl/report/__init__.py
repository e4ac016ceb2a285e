"""Renders verdicts and traces for people. Importing this package loads none of its renderers."""
