"""Requests, the scheduler, sampling, and one step: schedule, run, commit."""
